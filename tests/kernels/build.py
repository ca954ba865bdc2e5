"""`python -m tests.kernels.build 90` builds every kernel for sm90 through its own launcher, and runs none.

It prints a line of JSON for each build. It needs no GPU, and must run without TRITON_INTERPRET.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.simulated.cards import SHARED_KIB
from verl_lite.attention.segments import TILE, Segments
from verl_lite.triton_kernels import common, logits, packed_attention, paged_attention

# Head size, precision and soft cap. The last has chunks in place of a sliding window.
SHAPES = [
    (64, torch.bfloat16, None),
    (128, torch.bfloat16, None),
    (256, torch.bfloat16, 50.0),
    (80, torch.float32, None),
]


def build_instead_of_launching(architecture):
    common.shared_memory = lambda _: SHARED_KIB[architecture] << 10
    target, run = GPUTarget("cuda", architecture, 32), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )

    def build(kernel, *args, grid, warmup, **kwargs):
        built = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        facts = {"kernel": f"{kernel.fn.__module__}.{kernel.fn.__name__}", "triton": triton.__version__}
        facts |= {"cubin_bytes": len(built.asm["cubin"]), "shared_bytes": built.metadata.shared}
        facts |= {"size": kwargs.get("SIZE"), "wgmma": "wgmma" in built.asm["ptx"]}
        print(json.dumps(facts | {"wide_copies": ", 0x10" in built.asm["ptx"]}))

    triton.JITFunction.run = build


def launch_all():
    segments, rows = Segments([16], torch.device("cpu")), torch.zeros(16, dtype=torch.int64)
    layout = (segments.tiles, segments.paths, TILE)
    for size, dtype, softcap in SHAPES:
        query, key = torch.empty(16, 14, size, dtype=dtype), torch.empty(16, 2, size, dtype=dtype)
        options, table = (0.1, 100, softcap, size == 80), torch.zeros(16, 77, dtype=torch.int32)
        saved = packed_attention.forward(query, key, key, *layout, *options)
        packed_attention.backward(query, query, key, key, *saved, segments.positions, *layout, *options)
        paged_attention.attend(query, key, key, rows, table, rows, rows, *options, None)
        chunk, sums = torch.empty(16, 4096, dtype=dtype), torch.empty(16, 4)
        logits.accumulate(chunk, rows, sums, 0, 1.0, softcap)
        logits.gradient(chunk, rows, sums, sums[:, 0], sums[:, 1], 0, 1.0, softcap)


if __name__ == "__main__":
    build_instead_of_launching(int(sys.argv[1]))
    launch_all()
