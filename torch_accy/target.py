"""The GPUs that schedules are made for, by the figures that their maker publishes."""

import os
from dataclasses import dataclass, replace

import torch

from torch_accy.errors import InvalidOption

# What one more kernel is taken to cost, on the host and on the card together.
LAUNCH_SECONDS = 4e-6

TENSOR_CORE_ARCH = 80  # the first on which Triton's products use tensor cores

# The dtypes that not every GPU can convert, with the first architecture that can. Below sm_80,
# Triton converts bfloat16 in software.
FIRST_ARCH = {torch.float8_e4m3fn: 89}


@dataclass(frozen=True)
class Target:
    name: str
    arch: int  # 90 is sm_90
    multiprocessors: int
    bandwidth: float  # bytes a second, to main memory
    rate: float  # float32 instructions a second
    shared_bytes: int  # the most that one block can have
    memory_bytes: int
    tensor_rate: float  # of dense products of 16-bit floats, in operations a second
    # The interpreter's cost is per program, so its own schedules put many rows in each.
    interpreter: bool = False
    card: str = ""  # the real one, where it is only near to the one that is named


_KIB, _GB = 1024, 10**9
TARGETS = {
    target.name: target
    for target in (
        Target("t4", 75, 40, 0.32e12, 4.05e12, 64 * _KIB, 16 * _GB, 65e12),
        Target("a100", 80, 108, 2.04e12, 9.75e12, 163 * _KIB, 80 * _GB, 312e12),
        Target("a10", 86, 72, 0.60e12, 15.6e12, 99 * _KIB, 24 * _GB, 125e12),
        Target("l4", 89, 58, 0.30e12, 15.1e12, 99 * _KIB, 24 * _GB, 121e12),
        Target("l40s", 89, 142, 0.86e12, 45.8e12, 99 * _KIB, 48 * _GB, 362e12),
        Target("h100", 90, 132, 3.35e12, 33.5e12, 227 * _KIB, 80 * _GB, 989e12),
        Target("h200", 90, 132, 4.80e12, 33.5e12, 227 * _KIB, 141 * _GB, 989e12),
        Target("b200", 100, 148, 8.00e12, 37.5e12, 227 * _KIB, 180 * _GB, 2250e12),
    )
}


def requested_target(name: str) -> str:
    """The option, or `TORCH_ACCY_TARGET` where the option leaves the choice open."""
    if name == "auto":
        name = os.environ.get("TORCH_ACCY_TARGET") or name
    if name != "auto" and name not in list(TARGETS):
        raise InvalidOption(f"unknown target {name!r}; choose from auto, {', '.join(TARGETS)}")
    return name


def find_target(name: str | Target, device: torch.device) -> Target:
    """The named target; for "auto", the card that `device` is, or else the interpreter."""
    if isinstance(name, Target):
        return name
    if (name := requested_target(name)) != "auto":
        return TARGETS[name]
    if device.type != "cuda" or not torch.cuda.is_available():
        return replace(TARGETS["h100"], name="interpreter", interpreter=True)
    card = torch.cuda.get_device_properties(device)
    arch = 10 * card.major + card.minor
    nearest = min(
        TARGETS.values(),
        key=lambda known: (
            known.name not in card.name.lower().replace("-", " ").split(),
            abs(known.arch - arch),
            abs(known.multiprocessors - card.multi_processor_count),
        ),
    )
    count, memory = card.multi_processor_count, card.total_memory
    other = "" if (nearest.arch, nearest.multiprocessors) == (arch, count) else card.name
    return replace(nearest, arch=arch, multiprocessors=count, memory_bytes=memory, card=other)
