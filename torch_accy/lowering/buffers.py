"""The buffer plan: memory is allocated for its first use, and freed after its last."""

from __future__ import annotations

from collections.abc import Sequence

from torch_accy.lowering.memory import Buffer
from torch_accy.lowering.plan import Lifetime, Step


def plan_lifetimes(steps: Sequence[Step], returned: Sequence[Buffer]) -> tuple[Lifetime, ...]:
    uses = [*((*step.reads, *step.writes) for step in steps), returned]
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, buffers in enumerate(uses):
        for buffer in buffers:
            first.setdefault(buffer.memory, number)
            last[buffer.memory] = number
    allocates: list[list[Buffer]] = [[] for _ in uses]
    frees: list[list[Buffer]] = [[] for _ in uses]
    for buffer, number in first.items():
        if buffer.source == "kernel":
            allocates[number].append(buffer)
        if buffer.source != "constant" and last[buffer] < len(steps):
            frees[last[buffer]].append(buffer)
    return tuple(Lifetime(tuple(a), tuple(f)) for a, f in zip(allocates, frees, strict=True))
