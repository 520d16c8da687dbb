"""Options that are off by default, and when a call would gain from one."""

from torch_accy.report.text import megabytes
from torch_accy.target import Target

_LARGE_SHARE = 1 / 50  # of the card's memory; their gradient takes as much again


def suggestions(logits_bytes: int, target: Target) -> tuple[str, ...]:
    if (share := logits_bytes / target.memory_bytes) < _LARGE_SHARE:
        return ()
    return (
        f"The logits of a cross-entropy take {megabytes(logits_bytes)} MB, {share:.0%} of the "
        "card. With the option `chunk_logits` they never exist whole, and backward repeats one "
        "matmul.",
    )
