"""Times a kernel on the current CUDA device."""

import statistics
from collections.abc import Callable

import torch

Clock = Callable[[Callable[[], object], Callable[[], object]], float]
"""Takes what comes before each run, untimed, and what to time. Gives seconds."""

_RUNS = 25


def cuda_clock(before: Callable[[], object], run: Callable[[], object]) -> float:
    """The median. Each run finds L2 flushed, and is queued while the card is still flushing it."""
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    flush = torch.empty(max(4 * cache_bytes, 1 << 26), dtype=torch.uint8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_RUNS)]
    for start, end in pairs:
        before()
        flush.zero_()
        start.record()
        run()
        end.record()
    pairs[-1][1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3)
