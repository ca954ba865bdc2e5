"""Prepares a worker's process, before it touches its device."""

import os
import socket
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from verl_lite.devices.memory import set_expandable_segments
from verl_lite.models.loading import silence_transformers

# By default these lie in the home folder, where the nodes of a cluster would overwrite each other's builds.
COMPILE_CACHES = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton", "FLASHINFER_WORKSPACE_BASE": "flashinfer"}


def prepare_process(device: str, external_lib: str | None) -> None:
    silence_transformers()
    use_node_local_caches()
    if device == "cuda":
        set_expandable_segments(True)
        # On Hopper, SDPA prefers cuDNN, which plans anew for each shape. Our shapes change at every call.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if external_lib:
        import_module(external_lib)


def use_node_local_caches() -> None:
    """A variable that the user has set stays."""
    # The host's name is in it because some sites share TMPDIR too.
    root = Path(tempfile.gettempdir(), f"verl_lite-cache-{os.getuid()}-{socket.gethostname()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():  # It holds code that we run, so another user's folder will not do.
        root = Path(tempfile.mkdtemp(prefix=f"{root.name}-"))
    for variable, name in COMPILE_CACHES.items():
        os.environ.setdefault(variable, str(root / name))
