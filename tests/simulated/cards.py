"""The cards that can be simulated. `SIMULATED_GPU` chooses one, and `SIMULATED_GPU_GIB` another size for it."""

import os
from types import SimpleNamespace

import torch

COUNT = 4
ARCHITECTURES = {"H100": 90, "A100": 80}
# The shared memory that one program may use.
SHARED_KIB = {80: 163, 89: 99, 90: 227}


def properties(_device=None):
    card = os.environ.get("SIMULATED_GPU", "H100")
    major, minor = divmod(ARCHITECTURES[card], 10)
    gib = float(os.environ.get("SIMULATED_GPU_GIB", 79))
    return SimpleNamespace(
        name=f"Simulated {card}",
        major=major,
        minor=minor,
        total_memory=int(gib * 2**30),
        shared_memory_per_block_optin=SHARED_KIB[ARCHITECTURES[card]] << 10,
        multi_processor_count=108,
        memory_clock_rate=1_600_000,
        memory_bus_width=5120,
    )


def show_to_the_driver(patch):
    """A driver only counts the cards and asks for their size. `patch` is a `pytest.MonkeyPatch`."""
    patch.setattr(torch.cuda, "device_count", lambda: COUNT)
    patch.setattr(torch.cuda, "get_device_properties", properties)
    patch.setenv("RAY_OVERRIDE_RESOURCES", f'{{"GPU": {COUNT}}}')
