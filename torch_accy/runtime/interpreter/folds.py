"""`tl.reduce` and `tl.associative_scan`, in log2(n) calls of the combine function on blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_accy.errors import InvalidArtifact
from torch_accy.runtime.interpreter.builder import operand
from torch_accy.runtime.interpreter.memory import Array
from torch_accy.runtime.interpreter.values import Value, block

Combine = Callable[..., Any]


def reduce(input: Any, axis: int | None, combine_fn: Combine, keep_dims: bool = False) -> Any:
    values = _operands(input)
    rank = len(values[0].extents)
    arrays = [x.handle.data.reshape(-1) if axis is None else x.handle.data for x in values]
    along = 0 if axis is None else axis % rank
    before = (slice(None),) * along
    while half := arrays[0].shape[along] // 2:
        low = [a[(*before, slice(half))] for a in arrays]
        high = [a[(*before, slice(half, None))] for a in arrays]
        arrays = _combine(combine_fn, values, low, high)
    if not keep_dims:
        arrays = [a.squeeze(along) for a in arrays]
    elif axis is None:
        arrays = [a.reshape((1,) * rank) for a in arrays]
    return _results(input, arrays)


def associative_scan(input: Any, axis: int, combine_fn: Combine, reverse: bool = False) -> Any:
    values = _operands(input)
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(x.handle.data, axis, 0)[order] for x in values]
    distance = 1
    while distance < len(arrays[0]):
        # A block's length is a power of two, so the first lanes are combined too, and then dropped.
        earlier = [np.roll(a, distance, 0) for a in arrays]
        combined = _combine(combine_fn, values, earlier, arrays)
        arrays = [
            np.concatenate([old[:distance], new[distance:]])
            for old, new in zip(arrays, combined, strict=True)
        ]
        distance *= 2
    return _results(input, [np.moveaxis(a[order], 0, axis) for a in arrays])


def add(x: Value, y: Value) -> Value:
    """Stands for the combine function of `tl.sum` and `tl.cumsum`, which needs no type checks."""
    return Value(x.handle.holding(operand(x.handle) + y.handle.data), x.type)


def _operands(input: Any) -> Sequence[Value]:
    values = (input,) if isinstance(input, Value) else tuple(input)
    shapes = {x.extents for x in values}
    if len(shapes) != 1 or () in shapes:
        raise InvalidArtifact(f"a reduction or scan takes blocks of one shape, not {shapes}")
    return values


def _combine(
    function: Combine, like: Sequence[Value], left: list[Array], right: list[Array]
) -> list[Array]:
    dtypes = [x.dtype for x in like]
    result = function(*map(block, left, dtypes), *map(block, right, dtypes))
    results = (result,) if isinstance(result, Value) else result
    if [x.dtype for x in results] != dtypes:
        raise InvalidArtifact(f"{function.__name__} must return the types that it takes: {dtypes}")
    return [x.handle.data for x in results]


def _results(input: Any, arrays: list[Array]) -> Any:
    if isinstance(input, Value):
        return block(arrays[0], input.dtype)
    return tuple(block(a, x.dtype) for a, x in zip(arrays, input, strict=True))
