"""The kernel workloads in terms of Liger's hand-written kernels, where that is installed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import Case, Maker, Workload

LIGER = "liger"


def _softmax(liger: Any, x: Tensor) -> Any:
    return liger.liger_softmax(x)


def _layer_norm(liger: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return liger.liger_layer_norm(x, weight, bias, 1e-5)


def _rms_norm_residual(liger: Any, x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    """In place, it would write over the gradient that every step is given."""
    return liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6, in_place=False)


def _cross_entropy(liger: Any, logits: Tensor, target: Tensor) -> Any:
    return liger.liger_cross_entropy(logits, target).float()


def _linear_cross_entropy(liger: Any, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    return liger.liger_fused_linear_cross_entropy(x, weight, target).float()


def _swiglu(liger: Any, gate: Tensor, up: Tensor) -> Any:
    return liger.liger_swiglu(gate, up)


def _rope(liger: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])


def _with_equal_halves(q: Tensor, k: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
    """Liger reads half of each table, because in a real model the other half repeats it."""
    return q, k, *(torch.cat([x.chunk(2, dim=-1)[0]] * 2, dim=-1) for x in tables)


CALLS: dict[str, Callable[..., Any]] = {
    **{f"softmax_{width}": _softmax for width in (1024, 4096, 16384, 131072)},
    "layer_norm": _layer_norm,
    "rms_norm_residual": _rms_norm_residual,
    "cross_entropy_50257": _cross_entropy,
    "cross_entropy_128256": _cross_entropy,
    "linear_cross_entropy": _linear_cross_entropy,
    "swiglu": _swiglu,
    "rope": _rope,
}
_ARGUMENTS = {"rope": _with_equal_halves}


def peers_of(name: str) -> tuple[str, ...]:
    return (LIGER,) if name in CALLS and find_spec("liger_kernel") else ()


def fitted(workload: Workload) -> Workload:
    """The plain code, on arguments that meet what Liger assumes."""

    def make(m: Maker) -> Case:
        fn, args = workload.make(m)
        return fn, _ARGUMENTS[workload.name](*args)

    return replace(workload, make=make) if workload.name in _ARGUMENTS else workload


def with_liger(workload: Workload) -> Workload:
    liger = import_module("liger_kernel.transformers.functional")
    call = functools.partial(CALLS[workload.name], liger)
    return replace(workload, make=lambda m: (call, fitted(workload).make(m)[1]))
