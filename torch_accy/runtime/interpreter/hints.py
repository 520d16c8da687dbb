"""What a kernel tells the compiler about its values. The compiler trusts it; this checks it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torch_accy.errors import InvalidArtifact
from torch_accy.runtime.interpreter.builder import Pointers
from torch_accy.runtime.interpreter.memory import Array
from torch_accy.runtime.interpreter.values import BUILDER, Value


def multiple_of(input: Any, values: int | Sequence[int]) -> Any:
    """Along each axis, every run of consecutive numbers starts at a multiple."""
    for numbers, factor in _by_axis(input, values):
        starts = np.ones(numbers.shape, bool)
        starts[1:] = np.diff(numbers, axis=0) != 1
        firsts = numbers[starts]
        if isinstance(input.handle, Pointers):
            firsts = BUILDER.create_ptr_to_int(input.handle.holding(firsts), None).data
        if (firsts % factor).any():
            raise InvalidArtifact(f"tl.multiple_of(..., {values}) does not hold")
    return input


def max_contiguous(input: Any, values: int | Sequence[int]) -> Any:
    """Along each axis, every group of so many lanes holds consecutive numbers."""
    for numbers, length in _by_axis(input, values):
        groups = numbers.reshape(-1, min(length, len(numbers)), *numbers.shape[1:])
        if (np.diff(groups, axis=1) != 1).any():
            raise InvalidArtifact(f"tl.max_contiguous(..., {values}) does not hold")
    return input


def static_assert(condition: Any, msg: str = "") -> None:
    if not condition:
        raise InvalidArtifact(f"tl.static_assert failed: {msg}")


def _by_axis(input: Any, values: int | Sequence[int]) -> Iterator[tuple[Array, int]]:
    """For each axis that something is claimed of: the numbers, that axis first, and the claim."""
    if isinstance(input, Value):
        claims = values if isinstance(values, Sequence) else [values]
        for axis, claim in zip(range(input.handle.data.ndim), map(int, claims), strict=True):
            if claim > 1:
                yield np.moveaxis(input.handle.data, axis, 0), claim
