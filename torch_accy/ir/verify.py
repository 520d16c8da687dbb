"""Checks that a graph keeps the rules that its ops state.

Sizes are compared exactly where an op passes them through. Bounds and element counts are refused
only where they are provably wrong, since PyTorch may know more about a symbol than the graph does.
"""

import functools
from collections.abc import Sequence

import torch

from torch_accy.errors import InvalidArtifact
from torch_accy.ir import dtypes, ops
from torch_accy.ir.elementwise import Compare, Elementwise
from torch_accy.ir.graph import Graph, Node, Op, Value
from torch_accy.ir.printer import format_type
from torch_accy.ir.sizes import Size, at_most, normal, symbols_of
from torch_accy.ir.symbols import bindings, leaves, symbols_in

_BOUNDARY = (ops.Input, ops.Captured, ops.Store, ops.View, ops.Write, ops.Call)


def verify(graph: Graph) -> None:
    defined: set[Value] = set()
    bound = {binding.symbol for binding in bindings(graph)}
    for node in graph.nodes:
        try:
            _require(defined.issuperset(node.operands), "an operand is not defined before its use")
            _check_types(node)
            _check(node.op, node.operands, node.results)
            if isinstance(node.op, ops.Call):
                bound.update(symbol for symbol, _ in node.op.binds)
            # A call may bind a symbol in the type of an input, or in that of its own result.
            if not isinstance(node.op, (ops.Input, ops.Call)):
                _require(symbols_in(node) <= bound, "it has a symbol that nothing binds")
            elif isinstance(node.op, ops.Call):
                used = symbols_of(leaves((node.op.args, node.op.kwargs)))
                _require(used <= bound, "an argument has a symbol that nothing binds")
        except (InvalidArtifact, ValueError) as error:  # ValueError: too many or too few operands
            raise InvalidArtifact(f"{_signature(node)}: {error}", node.origin) from None
        defined.update(node.results)

    inputs = [x for x in graph.inputs if isinstance(x, Value)]
    declared = {node.result for node in graph.nodes if isinstance(node.op, ops.Input)}
    _require(set(inputs) == declared, "the graph's inputs are not those of its input nodes")
    _require(symbols_of(graph.outputs) <= bound, "an output has a symbol that nothing binds")
    for x in graph.outputs:
        if isinstance(x, Value) and not (x in defined and x.in_memory):
            raise InvalidArtifact("an output is not a value in memory", x.node.origin)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise InvalidArtifact(complaint)


def _signature(node: Node) -> str:
    op = node.op
    name = op.name if isinstance(op, (Elementwise, ops.Call)) else type(op).__name__.lower()
    operands, results = ([format_type(x.type) for x in xs] for xs in (node.operands, node.results))
    return f"{name}({', '.join(operands)}) -> {', '.join(results)}"


def _check_types(node: Node) -> None:
    if not isinstance(node.op, ops.Call):
        _require(all(x.type for x in node.operands), "only a call can use an opaque value")
    for x in node.results:
        _require(x.node is node, "a result belongs to another node")
        _require(x.in_memory == isinstance(node.op, _BOUNDARY), "strides belong to the boundary")
        if x.type is not None:
            _require(x.dtype in dtypes.STORED, "kernels do not handle this dtype")
            _require(all(size == normal(size) for size in x.shape), "a size is not normal")
            _require(all(type(n) is not int or n >= 0 for n in x.shape), "a size is negative")
            _require(len(x.type.strides or x.shape) == x.rank, "there is not one stride to a size")


def _same_dtype(*values: Value) -> None:
    _require(len({x.dtype for x in values}) == 1, "the dtypes differ")


def _same_shape(*values: Value) -> None:
    _require(len({x.shape for x in values}) == 1, "the shapes differ")


def _distinct_dims(dims: Sequence[int], rank: int) -> None:
    valid = all(0 <= dim < rank for dim in dims) and len(set(dims)) == len(dims)
    _require(valid, f"{tuple(dims)} are not distinct dimensions")


def _without(x: Value, dims: Sequence[int]) -> tuple[Size, ...]:
    return tuple(size for dim, size in enumerate(x.shape) if dim not in dims)


def _indexes(indices: Sequence[Value], x: Value) -> None:
    _require(len(indices) == x.rank > 0, "there is not one index for each dimension")
    _require(all(index.dtype == torch.int64 for index in indices), "an index is not int64")


Values = Sequence[Value]


@functools.singledispatch
def _check(op: Op, operands: Values, results: Values) -> None:
    _require(isinstance(op, (ops.Constant, ops.Input, ops.Captured)), "the op is not known")
    _require(not operands and len(results) == 1, "it takes no operand and has one result")


@_check.register
def _iota(op: ops.Iota, operands: Values, results: Values) -> None:
    (), (y,) = operands, results
    _distinct_dims([op.dim], y.rank)
    _require(y.dtype == torch.int64, "the result is not int64")


@_check.register
def _random(op: ops.Random, operands: Values, results: Values) -> None:
    (seed,), (y,) = operands, results
    _require((seed.dtype, seed.shape) == (torch.int64, ()), "the seed is not one int64")
    _require(y.dtype == torch.int32, "the result is not int32")


@_check.register
def _elementwise(op: Elementwise, operands: Values, results: Values) -> None:
    (y,) = results
    _require(len(operands) == op.arity, f"it takes {op.arity} operands")
    _same_shape(*operands, y)
    _same_dtype(*operands)
    dtype = operands[0].dtype
    _require(dtype in op.accepts, "it does not accept this dtype")
    _require(y.dtype == (torch.bool if isinstance(op, Compare) else dtype), "wrong result dtype")


@_check.register
def _select(op: ops.Select, operands: Values, results: Values) -> None:
    (condition, a, b), (y,) = operands, results
    _require(condition.dtype == torch.bool, "the condition is not bool")
    _same_shape(condition, a, b, y)
    _same_dtype(a, b, y)


@_check.register
def _convert(op: ops.Convert, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_shape(x, y)
    if op.soft:
        narrow = {x.dtype, y.dtype} - {torch.float32}
        _require(len(narrow) == 1 and narrow <= dtypes.NARROW_FLOATS, "it cannot be soft")


@_check.register
def _bitcast(op: ops.Bitcast, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_shape(x, y)
    _require(x.dtype.itemsize == y.dtype.itemsize, "the widths differ")


@_check.register
def _broadcast(op: ops.Broadcast, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    _distinct_dims(op.dims, y.rank)
    kept = all(size in (1, y.shape[dim]) for size, dim in zip(x.shape, op.dims, strict=True))
    _require(kept, "a size other than 1 changes")


@_check.register
def _reshape(op: ops.Reshape, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    gap = normal(x.numel - y.numel)
    _require(type(gap) is not int or gap == 0, "the number of elements changes")


@_check.register
def _transpose(op: ops.Transpose, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    _require(sorted(op.order) == list(range(x.rank)), "the order is no permutation")
    _require(y.shape == tuple(x.shape[dim] for dim in op.order), "wrong result shape")


@_check.register
def _slice(op: ops.Slice, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    for size, start, step, length in zip(x.shape, op.starts, op.steps, y.shape, strict=True):
        outside = at_most(start, -1) or at_most(size, start + (length - 1) * step)
        _require(y.numel == 0 or not outside, "it reaches outside its operand")


@_check.register
def _reverse(op: ops.Reverse, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    _same_shape(x, y)
    _distinct_dims(op.dims, x.rank)


@_check.register
def _pad(op: ops.Pad, operands: Values, results: Values) -> None:
    (x, fill), (y,) = operands, results
    _same_dtype(x, fill, y)
    _same_shape(fill, y)
    _require(len(op.low) == x.rank == y.rank, "the ranks differ")


@_check.register
def _concatenate(op: ops.Concatenate, operands: Values, results: Values) -> None:
    (y,) = results
    _same_dtype(*operands, y)
    _distinct_dims([op.dim], y.rank)
    others = {(x.rank, _without(x, [op.dim])) for x in (*operands, y)}
    _require(len(others) == 1, "the pieces differ in another dimension")
    length = normal(sum(x.shape[op.dim] for x in operands))
    _require(length == y.shape[op.dim], "the lengths do not add up")


@_check.register
def _gather(op: ops.Gather, operands: Values, results: Values) -> None:
    (x, *indices), (y,) = operands, results
    _same_dtype(x, y)
    _indexes(indices, x)
    _same_shape(*indices, y)


@_check.register
def _scatter(op: ops.Scatter, operands: Values, results: Values) -> None:
    (base, updates, mask, *indices), (y,) = operands, results
    _same_dtype(base, updates, y)
    _same_shape(base, y)
    _same_shape(updates, mask, *indices)
    _indexes(indices, base)
    _require(mask.dtype == torch.bool, "the mask is not bool")
    _require(not op.combine or y.dtype in ops.atomic_dtypes(op.combine), "no atomic for this dtype")


def _combines(kind: str, x: Value) -> None:
    accepts = dict.fromkeys(("softmax", "moments", "logaddexp"), dtypes.FLOATS)
    accepts |= dict.fromkeys(("max", "min"), dtypes.COMPUTED)
    _require(x.dtype in accepts.get(kind, dtypes.NUMBERS), f"{kind} does not accept this dtype")


@_check.register
def _reduce(op: ops.Reduce, operands: Values, results: Values) -> None:
    x, *positions = operands
    _same_shape(*operands)
    _combines(op.kind, x)
    _distinct_dims(op.axes, x.rank)
    _require(op.axes, "it has no axes")
    _require(len(positions) == op.kind.startswith("arg"), "wrong number of operands")
    shape = (*([] if op.parts is None else [op.parts]), *_without(x, op.axes))
    typed_as = [x, x] if op.kind in ("softmax", "moments") else operands
    for y, like in zip(results, typed_as, strict=True):
        _require((y.dtype, y.shape) == (like.dtype, shape), "wrong result type")


@_check.register
def _segment_sum(op: ops.SegmentSum, operands: Values, results: Values) -> None:
    (x, starts, stops), (y,) = operands, results
    _combines("sum", x)
    _same_shape(starts, stops)
    _require(starts.dtype == stops.dtype == torch.int64, "its bounds are not int64")
    _require(y.shape == (*starts.shape, *x.shape[1:]), "wrong result type")


@_check.register(ops.Dot)
@_check.register(ops.Contract)
@_check.register(ops.Attend)
def _product(op: Op, operands: Values, results: Values) -> None:
    *left, right = operands
    _same_shape(*left)
    _require(left[0].rank == right.rank == 3, "its operands are no batches of matrices")
    shape = (*left[0].shape[:2], right.shape[2])
    _require(results[0].shape[-3:] == shape, "wrong result type")


@_check.register
def _scan(op: ops.Scan, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    _same_shape(x, y)
    _combines(op.kind, x)
    _distinct_dims([op.axis], x.rank)


@_check.register
def _store(op: ops.Store, operands: Values, results: Values) -> None:
    (x,), (y,) = operands, results
    _same_dtype(x, y)
    _same_shape(x, y)
    steps = zip(y.shape, y.tensor.strides or (), strict=True)
    _require(y.numel == 0 or all(n == 1 or step != 0 for n, step in steps), "its strides overlap")


@_check.register
def _view(op: ops.View, operands: Values, results: Values) -> None:
    (base,), (y,) = operands, results
    _same_dtype(base, y)
    _require(base.in_memory, "the base is not in memory")


@_check.register
def _write(op: ops.Write, operands: Values, results: Values) -> None:
    (target, x), (y,) = operands, results
    _require(isinstance(target.node.op, ops.Input), "the target is not an input")
    _same_dtype(target, x)
    _same_shape(target, x)
    _require(y.type == target.type, "the result is not typed as the target")


@_check.register
def _call(op: ops.Call, operands: Values, results: Values) -> None:
    _require(all(x.in_memory for x in operands), "an operand is not in memory")
    _require(len(op.paths) == len(results), "there is not one path for each result")
    numbers = {x.number for x in leaves((op.args, op.kwargs)) if isinstance(x, ops.Operand)}
    _require(numbers <= set(range(len(operands))), "an argument names no operand")
    _require(op.kind != "fallback" or op.reason, "a fallback gives no reason")
