"""Times attention beside Inductor, FlexAttention and SDPA, and products beside cuBLAS.

accy and Inductor compile the same plain code. Each library gets the problem in its own terms.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.gpu.measure import BF16_TOLERANCE, Measurement, Setting, observe, relative_error
from benchmarks.workloads import Maker

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Attention:
    """Forward and backward. The two functions take positions, as FlexAttention's do."""

    keeps: Function | None = None  # of the query and the key
    bias: Function | None = None  # of the head, the query and the key
    cap: float | None = None
    head: int = 128

    @property
    def contenders(self) -> tuple[str, ...]:
        return "accy", "inductor", "flex", *(() if self.cap else ["sdpa"])

    def arguments(self, m: Maker) -> list[Tensor]:
        shape = m.pick((1, 2, 24, 16), (4, 16, 2048, self.head))
        return [m.randn(*shape, grad=True) for _ in range(3)]

    def plain(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        head, query, key = _positions(q)
        scores = self._changed(q @ k.mT / math.sqrt(q.shape[-1]), None, head, query, key)
        if self.keeps:
            scores = scores.masked_fill(~self.keeps(query, key), -math.inf)
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    def library(self, name: str, args: list[Tensor]) -> Function:
        """Masks are made beforehand, and are not timed."""
        q, keeps = args[0], self.keeps
        if name == "flex":
            blocks = keeps and create_block_mask(
                lambda b, h, i, j: keeps(i, j), None, None, q.shape[2], q.shape[2], q.device
            )
            flex = torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention
            return functools.partial(flex, score_mod=self._changed, block_mask=blocks)
        if not self.bias and keeps in (None, _causal):
            return functools.partial(F.scaled_dot_product_attention, is_causal=bool(keeps))
        head, query, key = _positions(q)
        mask = self.bias(head, query, key).to(q.dtype) if self.bias else q.new_zeros(1, 1, 1)
        mask = mask.masked_fill(~keeps(query, key), -math.inf) if keeps else mask
        return functools.partial(F.scaled_dot_product_attention, attn_mask=mask[None])

    def _changed(self, score: Tensor, batch: Any, head: Tensor, query: Tensor, key: Tensor) -> Any:
        if self.cap:
            score = self.cap * torch.tanh(score / self.cap)
        return score + self.bias(head, query, key) if self.bias else score


def _positions(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    heads, keys = (torch.arange(size, device=q.device) for size in q.shape[1:3])
    return heads[:, None, None], keys[:, None], keys


def _causal(query: Tensor, key: Tensor) -> Tensor:
    return key <= query


@dataclass(frozen=True)
class Product:
    """Forward only. cuBLAS does the bare products, on weights that are already wide."""

    plain: Function
    shape: tuple[int, int, int]  # rows, depth and columns
    weights: int = 1
    int8: bool = False
    contenders = ("accy", "inductor", "cublas")

    def arguments(self, m: Maker) -> list[Tensor]:
        rows, depth, columns = m.pick((min(self.shape[0], 3), 16, 24), self.shape)
        weights = [m.randn(columns, depth) for _ in range(self.weights)]
        weights = [(w * 30).to(torch.int8) if self.int8 else w * depth**-0.5 for w in weights]
        return [m.randn(rows, depth), m.randn(columns), *weights]

    def library(self, name: str, args: list[Tensor]) -> Function:
        weights = [w.to(args[0].dtype) for w in args[2:]]

        def products(x: Tensor, *_: Tensor) -> Tensor:
            results = [F.linear(x, w) for w in weights]
            return results[0]

        return products


def _gelu(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _gated(x: Tensor, bias: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up, bias)


def _dequantised(x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype) * scale[:, None])


PROBLEMS: dict[str, Attention | Product] = {
    "soft_capped": Attention(_causal, cap=50.0),
    "small_gelu": Product(_gelu, (512, 256, 1024)),
    "window": Attention(lambda i, j: (j <= i) & (i - j < 512)),
    "int8_weights": Product(_dequantised, (16, 4096, 11008), int8=True),
    "alibi": Attention(_causal, lambda h, i, j: torch.exp2(-(h + 1) / 2) * (j - i), head=64),
    "one_row_gated": Product(_gated, (1, 4096, 14336), weights=2),
    "causal": Attention(_causal),
    "small_gated": Product(_gated, (512, 256, 1024), weights=2),
    "documents": Attention(lambda i, j: i // 300 == j // 300, head=64),
    "large_gelu": Product(_gelu, (8192, 4096, 4096)),
}


def measure(name: str, contender: str, setting: Setting) -> Measurement:
    problem = PROBLEMS[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    args = problem.arguments(Maker(torch.device(setting.device), setting.size))
    if contender == "flex" and setting.device == "cpu":  # where it has no backward
        args = [x.detach() for x in args]
    pull = torch.randn_like(args[0])

    def results(fn: Function, args: list[Tensor]) -> list[Tensor]:
        setting.begin_step()
        y = fn(*args)
        return [y, *(torch.autograd.grad(y, args, pull.to(y.dtype)) if y.requires_grad else ())]

    started = setting.clock()
    if backend := setting.backend_of(contender):
        fn = setting.compile(problem.plain, args, backend)
    else:
        fn = problem.library(contender, args)
    found = observe(lambda: results(fn, args), setting, started, hide_host=True)
    if contender == "cublas":
        return found
    actual = [x.detach().to(torch.float32, copy=True) for x in results(fn, args)]
    exact = results(problem.plain, [x.float() for x in args])
    return replace(found, error=relative_error(actual, exact), tolerance=BF16_TOLERANCE)
