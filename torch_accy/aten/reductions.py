"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import torch

from torch_accy.aten.builder import AtenBuilder, Dims, axes_of, count, kept_shape
from torch_accy.aten.registry import aten, prims, rule
from torch_accy.ir import elementwise as ew
from torch_accy.ir import ops
from torch_accy.ir.builder import Arg
from torch_accy.ir.dtypes import computed_as
from torch_accy.ir.graph import Value

Extreme = Literal["max", "min"]


def _accumulated(g: AtenBuilder, kind: Any, x: Value) -> tuple[Any, Value]:
    """The operand in the result's dtype, and what `kind` comes to in it."""
    x = g.promote(g.reshape(x, x.shape or (1,)), g.result.dtype)
    if x.dtype == torch.bool:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    return kind, x


def _reduce(
    kind: ops.Combine, g: AtenBuilder, x: Value, dims: Dims = None, *_: object, **__: object
) -> Value:
    kind, x = _accumulated(g, kind, x)
    return g.fold(kind, x, axes_of(x, dims))


rule(aten.sum, prims.sum)(functools.partial(_reduce, "sum"))
rule(aten.prod)(functools.partial(_reduce, "prod"))
rule(aten.amax, aten.max.default)(functools.partial(_reduce, "max"))
rule(aten.amin, aten.min.default)(functools.partial(_reduce, "min"))


def _holds(kind: Extreme, g: AtenBuilder, x: Value, dims: Dims = None, *_: object) -> Value:
    axes = () if dims == [] else axes_of(x, dims)
    return g.fold(kind, g.convert(x, torch.bool), axes)


rule(aten.any)(functools.partial(_holds, "max"))
rule(aten.all)(functools.partial(_holds, "min"))


@rule(aten.mean)
def mean(g: AtenBuilder, x: Value, dims: Dims = None, *_: object, **__: object) -> Value:
    return g.mean(g.promote(x, g.result.dtype), axes_of(x, dims))


@rule(aten.var_mean.correction)
def var_mean(
    g: AtenBuilder, x: Value, dims: Dims = None, *, correction: Arg | None = None, **_: object
) -> tuple[Value, Value]:
    x, axes = g.widen(x), axes_of(x, dims)
    centre, squares = g.moments(x, axes)
    freedom = count(x, axes) - (1 if correction is None else correction)
    if isinstance(freedom, (int, float)):
        return g.div(squares, max(freedom, 0)), centre
    return g.div(squares, g.apply(ew.MAXIMUM, g.constant(freedom, x.dtype), 0)), centre


@rule(aten.std_mean.correction)
def std_mean(g: AtenBuilder, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, centre = var_mean(g, *args, **kwargs)
    return g.apply(ew.SQRT, variance), centre


rule(aten.var.correction)(lambda g, *args, **kwargs: var_mean(g, *args, **kwargs)[0])
rule(aten.std.correction)(lambda g, *args, **kwargs: std_mean(g, *args, **kwargs)[0])


@rule(aten.linalg_vector_norm)
def vector_norm(
    g: AtenBuilder, x: Value, order: Any = 2, dims: Dims = None, *_: object, **__: object
) -> Value:
    if x.dtype != computed_as(g.result.dtype):
        x = g.promote(x, g.result.dtype)
    axes = axes_of(x, dims)
    size = g.apply(ew.ABS, x)
    if order == 0:
        return g.fold("sum", g.convert(g.apply(ew.NE, x, 0), x.dtype), axes)
    if order == 1 or count(x, axes) == 1:
        return g.fold("sum", size, axes)
    if order == 2:
        return g.apply(ew.SQRT, g.fold("sum", g.mul(x, x), axes))
    if order in (math.inf, -math.inf):
        return g.fold("max" if order > 0 else "min", size, axes)
    return g.apply(ew.POW, g.fold("sum", g.apply(ew.POW, size, order), axes), 1 / order)


@rule(aten._cdist_forward)
def distances(g: AtenBuilder, x: Value, y: Value, order: float, mode: object = None) -> Value:
    rows = g.reshape(g.widen(x), (*x.shape[:-1], 1, x.shape[-1]))
    columns = g.reshape(g.widen(y), (*y.shape[:-2], 1, *y.shape[-2:]))
    if x.shape[-1] == 0:
        return g.cast(0, g.result)
    return vector_norm(g, g.sub(rows, columns), order, -1)


@rule(aten._pdist_forward)
def distances_within(g: AtenBuilder, x: Value, order: float = 2.0) -> Value:
    """Counted from the last pair, the pairs fill a triangle, whose row is found by a root."""
    (pairs,), (n, width) = g.result.shape, x.shape
    if width == 0:
        return g.cast(0, g.result)
    number = g.sub(pairs - 1, g.iota([pairs, width], 0))
    root = g.apply(ew.SQRT, g.convert(g.add(g.mul(number, 8), 1), torch.float64))
    row = g.convert(g.mul(g.sub(root, 1), 0.5), torch.int64)
    column = g.sub(number, g.apply(ew.SHIFT_RIGHT, g.mul(row, g.add(row, 1)), 1))
    along = g.iota([pairs, width], 1)
    a, b = (g.gather(g.widen(x), [at, along]) for at in (g.sub(n - 2, row), g.sub(n - 1, column)))
    return vector_norm(g, g.sub(a, b), order, -1)


def comparable(g: AtenBuilder, x: Value) -> Value:
    """`x` as numbers that are in the order that eager sees."""
    return g.convert(x, torch.int8) if x.dtype == torch.bool else g.widen(x, exact=True)


def extreme_and_position(
    kind: Extreme, g: AtenBuilder, x: Value, dim: int | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    if dim is None or x.rank == 0:
        x, dim = g.reshape(x, [x.numel]), 0
    dim %= x.rank
    if x.shape[dim] == 1:
        return x, g.constant(0, torch.int64, x.shape)
    op = ops.Reduce("argmax" if kind == "max" else "argmin", (dim,))
    extreme, position = g.reduce_many(op, comparable(g, x), g.iota(x.shape, dim))
    shape = kept_shape(x, [dim])
    return g.reshape(extreme, shape), g.reshape(position, shape)


rule(aten.max.dim)(functools.partial(extreme_and_position, "max"))
rule(aten.min.dim)(functools.partial(extreme_and_position, "min"))
rule(aten.argmax)(lambda *args: extreme_and_position("max", *args)[1])
rule(aten.argmin)(lambda *args: extreme_and_position("min", *args)[1])


# Scans


def _scan(kind: str, g: AtenBuilder, x: Value, dim: int, **_: object) -> Value:
    kind, x = _accumulated(g, kind, x)
    return g.scan(kind, x, dim % x.rank)


rule(aten.cumsum)(functools.partial(_scan, "sum"))
rule(aten.cumprod)(functools.partial(_scan, "prod"))
rule(aten.logcumsumexp, aten._logcumsumexp)(functools.partial(_scan, "logaddexp"))


def _running_extreme(kind: Extreme, g: AtenBuilder, x: Value, dim: int) -> tuple[Value, Value]:
    """The position is that of the last element that equalled the extreme when it was reached."""
    x = comparable(g, g.reshape(x, x.shape or (1,)))
    dim %= x.rank
    extreme = g.scan(kind, x, dim)
    sets_it = g.any_of(g.apply(ew.EQ, x, extreme), g.isnan(x))
    return extreme, g.scan("max", g.select(sets_it, g.iota(x.shape, dim), 0), dim)


rule(aten.cummax)(functools.partial(_running_extreme, "max"))
rule(aten.cummin)(functools.partial(_running_extreme, "min"))
