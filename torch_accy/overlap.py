"""Arguments may overlap on a later call as they did not on the first. Dynamo does not guard that.

AOTAutograd's functional graph, and the kernels made from it, are right only while each mutated
argument overlaps the others as it did when it was traced.
"""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_accy import torch_private
from torch_accy.errors import warn_once

Tensors = list[tuple[int, Tensor]]  # each with the position of the argument that holds it
Span = Callable[[Tensor], tuple[int, int]]


def guard_overlap(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    examples: Sequence[Any],
    mutated: Sequence[bool] | None,
) -> Callable[..., Any]:
    """A function that calls `compiled` where that is right, and `eager` where it is not."""
    positions = [at for at, x in enumerate(examples) if isinstance(x, Tensor)]
    if len(positions) < 2 or (mutated is not None and not any(mutated)):
        return compiled
    # Arguments that AOTAutograd merged are rebuilt from one storage, at the traced offsets.
    merged = mutated is None or len(mutated) != len(examples)
    written = {at for at in positions if merged or (mutated and mutated[at])}

    def pattern(args: Sequence[Any]) -> set[tuple[Any, ...]]:
        tensors = [(at, part) for at in positions for part in _parts(args[at])]
        pairs = list(_meeting(tensors, written, _storage_span))
        if pairs and not merged:
            pairs = list(_meeting(tensors, written, _byte_span))
        return {(i, j, _relation(tensors[i][1], tensors[j][1])) for i, j in pairs}

    is_fake = any(isinstance(x, torch_private.FakeTensor) for x in examples)
    with torch_private.outside_fake_mode():
        seen = set() if is_fake else pattern(examples)
    # AOTAutograd sees no overlap between two storages, such as two tensors made of one array.
    traced = {(i, j, relation) for i, j, relation in seen if relation is not None}
    is_plain = all(_is_plain(examples[at]) for at in positions)  # Dynamo guards that
    tensors_of = operator.itemgetter(*positions)

    def run(*args: Any) -> Any:
        found = set() if is_plain and _are_apart(tensors_of(args)) else pattern(args)
        if found == traced or not (found or merged):
            return compiled(*args)
        warn_once(
            "torch_accy: an argument that the compiled function mutates overlaps the others in "
            "another way than when it was compiled. Such calls run op by op, without fusion."
        )
        return eager(*args)

    return run


def _parts(x: Any) -> Sequence[Tensor]:
    """The tensors with memory of their own that an argument is made of."""
    if torch_private.is_wrapper_subclass(x):
        return [part for name in x.__tensor_flatten__()[0] for part in _parts(getattr(x, name))]
    return [x] if _is_plain(x) else []


def _is_plain(x: object) -> bool:
    is_strided = isinstance(x, Tensor) and x.layout is torch.strided
    return is_strided and not torch_private.is_wrapper_subclass(x)


def _are_apart(tensors: Sequence[Tensor]) -> bool:
    """Do no two storages meet? Most calls end here, so it has no loop in Python."""
    storages = sorted(map(Tensor.untyped_storage, tensors), key=UntypedStorage.data_ptr)
    starts = list(map(UntypedStorage.data_ptr, storages))
    ends = map(operator.add, starts, map(UntypedStorage.nbytes, storages))
    return all(map(operator.le, ends, starts[1:]))


def _storage_span(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    start = storage.data_ptr()
    return start, start + storage.nbytes()


def _byte_span(x: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (x.numel() and last + 1) * x.element_size()


def _meeting(tensors: Tensors, written: Container[int], span: Span) -> Iterator[tuple[int, int]]:
    """The pairs of `tensors`, by number, whose spans meet and of which one is written."""
    reached: list[tuple[int, int]] = []
    for (start, end), number in sorted((span(x), n) for n, (_, x) in enumerate(tensors)):
        if start == end:
            continue
        reached = [earlier for earlier in reached if earlier[0] > start]
        for _, other in reached:
            if tensors[number][0] in written or tensors[other][0] in written:
                yield min(number, other), max(number, other)
        reached.append((end, number))


def _relation(a: Tensor, b: Tensor) -> tuple[Any, ...] | None:
    """Where two tensors lie in their storage, if they have the same one."""
    if torch_private.storage_identity(a) != torch_private.storage_identity(b):
        return None
    return tuple((x.storage_offset(), x.shape, x.stride()) for x in (a, b))
