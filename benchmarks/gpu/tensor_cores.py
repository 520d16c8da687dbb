"""Times attention beside Inductor, FlexAttention and SDPA, and products beside cuBLAS.

accy and Inductor compile the same plain code. Each library gets the problem in its own terms.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.gpu.measure import BF16_TOLERANCE, Measurement, Setting, relative_error
from benchmarks.gpu.results import Missing, cell, file_stem
from benchmarks.gpu.timing import time_step
from benchmarks.workloads import Maker

Function = Callable[..., Tensor]
Row = dict[str, Measurement | Missing]
CONTENDERS = ("accy", "inductor", "flex", "sdpa", "cublas")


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
    if backend := {"accy": "accy", "inductor": setting.inductor}.get(contender):
        fn = torch.compile(problem.plain, backend=backend, dynamic=False)
    else:
        fn = problem.library(contender, args)
    pull = torch.randn_like(args[0])

    def step(fn: Function = fn, args: list[Tensor] = args) -> list[Tensor]:
        y = fn(*args)
        return [y, *(torch.autograd.grad(y, args, pull.to(y.dtype)) if y.requires_grad else ())]

    started = time.perf_counter()
    results = step()
    torch.get_device_module(setting.device).synchronize()
    first_call_seconds = time.perf_counter() - started
    timing = time_step(step, setting.device, hide_host=True)
    if contender == "cublas":
        return Measurement(timing, first_call_seconds)
    exact = step(problem.plain, [x.float() for x in args])
    error = relative_error([x.float() for x in results], exact)
    return Measurement(timing, first_call_seconds, error, BF16_TOLERANCE)


def compare(
    names: list[str],
    attempt: Callable[[str, str], Measurement | Missing],
    device: str,
    out: Path | None,
) -> bool:
    """Prints a table, and writes it after each problem. Did accy match float32 on all of them?"""
    rows: dict[str, Row] = {}
    for name in names:
        rows[name] = {
            contender: attempt(name, contender) for contender in PROBLEMS[name].contenders
        }
        if out:
            out.mkdir(parents=True, exist_ok=True)
            stem = f"{file_stem(device)}-tensor-cores"
            figures = json.dumps({"device": device, "rows": rows}, default=dataclasses.asdict)
            (out / f"{stem}.json").write_text(figures + "\n")
            (out / f"{stem}.md").write_text("\n".join(_table(rows, device)) + "\n")
    print(*_table(rows, device), sep="\n")
    return all(_is_right(row["accy"]) for row in rows.values())


def _is_right(found: Measurement | Missing) -> bool:
    return isinstance(found, Measurement) and found.error <= found.tolerance


def _table(rows: dict[str, Row], device: str) -> Iterator[str]:
    def entry(found: Measurement | Missing | None) -> str:
        is_wrong = isinstance(found, Measurement) and not _is_right(found)
        return "-" if found is None else cell(found) + ", WRONG" * is_wrong

    yield f"# {device}\n"
    yield "Microseconds for one step from a cold L2 cache: median (first to third quartile)."
    yield "Attention includes backward. `cublas` is the bare products, without their neighbours.\n"
    yield f"| problem | {' | '.join(CONTENDERS)} |"
    yield f"| --- |{' --: |' * len(CONTENDERS)}"
    for name, row in rows.items():
        yield f"| {name} | {' | '.join(entry(row.get(c)) for c in CONTENDERS)} |"
