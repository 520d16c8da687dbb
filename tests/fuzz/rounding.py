"""Runs statements in eager, and bounds how far a right compiler's values can be from eager's.

Inputs are small whole numbers, so most values are exact in any order of evaluation and must be
equal. A smooth function, such as softmax, starts an error bound, which later statements carry on.
A statement is `Unsound` if no useful bound exists: an argmax of inexact values, say.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tests.fuzz.program import SCOPE, arguments

_LARGEST_ERROR = 0.25
_MOST_ELEMENTS = 60_000
_HIGHEST_RANK = 5


class Unsound(Exception):
    """Eager refuses the statement, or does not settle its result."""


class Known(NamedTuple):
    tensor: torch.Tensor
    error: float = 0.0


def run(program, inputs):
    known = dict(zip(program.inputs, map(Known, arguments(inputs)), strict=True))
    for statement in program.statements:
        known[statement.name] = execute(statement, known)
    return known


def execute(statement, known):
    """The statement's result. If it is unsound, it has changed nothing."""
    operands = [known[name] for name in statement.operands]
    tensors = {name: known[name].tensor for name in statement.operands}
    if not statement.mutates:
        result = _evaluate(statement, tensors)
        return Known(result, _error(statement.rule, operands, result))
    name, target = next(iter(tensors.items()))
    _require(not any(x.error for x in operands) and not _overlaps_itself(target))
    _require(not _error(statement.rule, operands, _evaluate(statement, _copied(tensors, name))))
    return Known(_evaluate(statement, tensors))


def _require(holds):
    if not holds:
        raise Unsound


def _copied(tensors, name):
    return tensors | {name: tensors[name].clone()}


def _evaluate(statement, tensors):
    try:
        result = eval(statement.expression, SCOPE | tensors)
    except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Unsound from error
    _require(result.numel() <= _MOST_ELEMENTS and result.dim() <= _HIGHEST_RANK)
    return result


def _overlaps_itself(x):
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * max(size - 1, 0)
    return False


def _magnitude(x):
    return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _error(rule, operands, result):
    tensors = [x.tensor for x in operands]
    error = max(x.error for x in operands)
    if rule == "move":
        return error
    floats = [x.dtype for x in (*tensors, result) if x.is_floating_point()]
    if not floats:
        return 0.0  # integers wrap alike in any order
    eps = max(torch.finfo(dtype).eps for dtype in floats)
    size = max(1.0, *map(_magnitude, tensors))
    finite = not any(x.isinf().any() for x in tensors)
    terms = max(2, tensors[0].numel() // max(result.numel(), 1))
    if rule in ("scan", "smooth"):
        terms = max((terms, *result.shape))
    elif rule == "scatter":
        terms = 1 + max(x.numel() for x in tensors)

    if rule == "cast" and not result.is_floating_point():
        _require(not error and tensors[0].isfinite().all())
        _require(size < 128 and (result.double() == tensors[0]).all())
    if rule in ("step", "product"):
        _require(not error)

    # The greatest value along the way, and how much an operand's error can grow.
    if rule in ("sum", "scan", "scatter"):
        peak, gain = terms * size, terms
    elif rule == "multiply":
        peak, gain = size * size, 2 * size + 1
    elif rule == "product":
        _require(terms <= 8)
        peak, gain = size**terms, 0
    elif rule == "smooth":
        # Whether an infinity gives NaN depends on the algorithm.
        _require(finite)
        peak, gain = max(size, _magnitude(result)), 8 * size
    else:
        peak, gain = size, 1

    if not error and rule != "smooth":
        _require(peak <= 2 / eps)  # every whole number up to there is exact
        return 0.0
    _require(finite or rule == "select")
    wide_eps = min(eps, torch.finfo(torch.float32).eps)
    error = gain * error + peak * (2 * eps + (32 + terms) * wide_eps)
    _require(error <= _LARGEST_ERROR)
    return error
