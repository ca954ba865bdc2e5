"""The attention back ends, and the choice among them. Tensors are [tokens, heads, head size].

A back end is one function, `(query, key, value, segments, options) -> output`, which raises for an option that it
lacks. One for separate sequences takes `Sequences`, of which `Segments` are a kind.
A kernel is used only after its outputs and gradients have agreed with SDPA's on the model's own traits. One that has
not is passed over in silence, so call `gap_to_sdpa` to see why.

To add a library's kernel for separate sequences, write it in `varlen.py` and list it in `CUDA_VARLEN_KERNELS`.
The built-in rollout's prefill then tries it, and so does training where the Triton kernel is off or fails. To have the
doctor try it, name it in `doctor/fast_paths.py`.

To add a kernel that reads a shared prompt once, write it in `shared_prefix.py` and try it in `choose_kernel`. If it
is one operator to torch.compile, say so in `can_be_compiled`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from verl_lite.attention.segments import TILE, Segments
from verl_lite.attention.shared_prefix import cpu_flash, triton_flash
from verl_lite.attention.traits import AttentionTraits
from verl_lite.attention.varlen import AttentionOptions, VarlenKernel, flash_attn, sdpa, torch_varlen
from verl_lite.devices.fast_path import FastPath, is_machine_fault, largest_gap, relative_gap

Kernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]
# The first of these that works is used. SDPA is the fallback on every device.
CUDA_VARLEN_KERNELS: tuple[VarlenKernel, ...] = (flash_attn, torch_varlen)
# The largest relative gap to SDPA that rounding explains.
LARGEST_GAP = 0.03
NO_TRITON = "trainer.use_triton=false"


def choose_kernel(
    device: torch.device, dtype: torch.dtype, traits: AttentionTraits, use_triton: bool = False
) -> Kernel:
    """The fastest kernel for a packed row that runs here and agrees with SDPA."""
    triton = FastPath("The Triton kernel for attention in training", use_triton, NO_TRITON)
    if triton.check(lambda: gap_to_sdpa(triton_flash, device, dtype, traits), LARGEST_GAP):
        return triton_flash
    if device.type == "cpu" and _works(cpu_flash, device, dtype, traits):
        return cpu_flash
    return choose_varlen_kernel(device, dtype, traits)


def choose_varlen_kernel(device: torch.device, dtype: torch.dtype, traits: AttentionTraits) -> VarlenKernel:
    """The fastest kernel for separate sequences that runs here and agrees with SDPA."""
    if device.type == "cuda":
        for kernel in CUDA_VARLEN_KERNELS:
            if _works(kernel, device, dtype, traits):
                return kernel
    return sdpa


def can_be_compiled(kernel: Kernel, traits: AttentionTraits, sliding_window: int | None) -> bool:
    """Whether the kernel is one operator to torch.compile.

    The other kernels loop over the sequences in Python, so a layer would compile anew for each micro-batch.
    """
    if kernel is cpu_flash:
        falls_back_to_sdpa = sliding_window or traits.softcap or traits.has_chunks
        return not falls_back_to_sdpa
    return kernel is triton_flash


@torch.inference_mode(False)
@torch.enable_grad()
def gap_to_sdpa(kernel: Kernel, device: torch.device, dtype: torch.dtype, traits: AttentionTraits) -> float:
    """The largest relative error of outputs and gradients, on a tree of prefixes, with and without a window."""
    prompt = range(TILE + 9)
    branch = range(prompt.stop + 5, prompt.stop + 9)
    segments = Segments([len(prompt), 5, len(branch), 3, 2], device, [range(0), prompt, prompt, branch, branch])
    generator = torch.Generator().manual_seed(0)

    def random_input(heads: int) -> Tensor:
        values = torch.randn(len(segments.positions), heads, traits.head_size, generator=generator)
        return values.to(device, dtype).requires_grad_()

    query = random_input(heads=4)
    key = random_input(heads=2)
    value = random_input(heads=2)

    def output_and_gradients(candidate: Kernel, options: AttentionOptions) -> list[Tensor]:
        output = candidate(query, key, value, segments, options)
        gradients = torch.autograd.grad(output.square().sum(), (query, key, value))
        return [output, *gradients]

    gaps = []
    for options in traits.trial_options(query.shape[1], device, dtype):
        ours = output_and_gradients(kernel, options)
        expected = output_and_gradients(sdpa, options)
        for actual, wanted in zip(ours, expected, strict=True):
            gaps.append(relative_gap([actual], [wanted]))
    return largest_gap(gaps)


def _works(kernel: Kernel, device: torch.device, dtype: torch.dtype, traits: AttentionTraits) -> bool:
    try:
        return gap_to_sdpa(kernel, device, dtype, traits) < LARGEST_GAP
    except Exception as error:  # The kernel is not installed, or not built for this device, precision or head size.
        if is_machine_fault(error):
            raise
        return False
