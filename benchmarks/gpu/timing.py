"""Times a step on the device, from a cold L2 cache."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

FLUSH_BYTES = 256 * 2**20  # more than the L2 cache of any supported card
HEAD_START_CYCLES = 4_000_000


@dataclass(frozen=True)
class Timing:
    """Microseconds: the median, and the first and third quartiles."""

    median: float
    low: float
    high: float


class _HostEvent:
    """Takes the place of a CUDA event in a rehearsal."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: _HostEvent) -> float:
        return 1000 * (end.seconds - self.seconds)


def time_step(
    step: Callable[[], object],
    device: str,
    *,
    hide_host: bool,
    prepare: Callable[[], object] = lambda: None,
) -> Timing:
    """With `hide_host` the GPU idles before each step, while the host queues its launches.

    Without it the host gets no head start. `prepare` runs before each step, and is not timed.
    """
    on_gpu = device == "cuda"
    warm_ups, repeats = (3, 30) if on_gpu else (0, 2)
    flush = torch.empty(FLUSH_BYTES if on_gpu else 1, dtype=torch.uint8, device=device)

    def event() -> Any:
        return torch.cuda.Event(enable_timing=True) if on_gpu else _HostEvent()

    spans = [(event(), event()) for _ in range(warm_ups + repeats)]
    for start, end in spans:
        prepare()
        flush.zero_()
        if on_gpu and hide_host:
            torch.cuda._sleep(HEAD_START_CYCLES)
        elif on_gpu:
            torch.cuda.synchronize()
        start.record()
        step()
        end.record()
    torch.get_device_module(device).synchronize()

    times = [1000 * start.elapsed_time(end) for start, end in spans[warm_ups:]]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, low, high)
