"""Checks one workload against eager and times it, for one contender."""

from __future__ import annotations

import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_accy  # noqa: F401  Registers the backend where the package is not installed.
from benchmarks.gpu.timing import Timing, time_step
from benchmarks.workloads import WORKLOADS, Case, Size, Workload, inputs_of, run_step

CONTENDERS = ("accy", "inductor", "eager", "copy")
BF16_TOLERANCE = 2e-2
FP32_TOLERANCE = {"kernel": 5e-5, "model": 1e-3}


@dataclass(frozen=True)
class Setting:
    device: str
    size: Size
    inductor: str  # the backend that runs under that name


ON_GPU = Setting("cuda", "full", "inductor")
REHEARSAL = Setting("cpu", "small", "aot_eager")


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    first_call_seconds: float  # compilation included
    # Only a compiler is checked against eager, by `relative_error`.
    error: float = 0.0
    tolerance: float = 0.0


def measure(name: str, contender: str, setting: Setting) -> Measurement:
    workload = WORKLOADS[name]
    backend = {"accy": "accy", "inductor": setting.inductor}.get(contender)
    torch.compiler.reset()
    if contender == "copy":
        step = _copy_step(workload, setting)
    else:
        step = _step(workload, *_build(workload, setting, backend))

    started = time.perf_counter()
    step()
    torch.get_device_module(setting.device).synchronize()
    first_call_seconds = time.perf_counter() - started
    timing = time_step(step, setting.device, hide_host=workload.kind == "kernel")
    del step

    if backend is None:
        return Measurement(timing, first_call_seconds)
    actual, expected = (_results(workload, setting, b) for b in (backend, None))
    in_bf16 = any(x.dtype == torch.bfloat16 for x in expected)
    tolerance = BF16_TOLERANCE if in_bf16 else FP32_TOLERANCE[workload.kind]
    return Measurement(timing, first_call_seconds, relative_error(actual, expected), tolerance)


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst tensor's root-mean-square error over its own magnitude.

    A gradient that is zero in exact arithmetic is all rounding noise, so no magnitude counts as
    less than a thousandth of the median one.
    """
    if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
        return math.inf
    magnitudes = torch.stack([_rms(x.float()) for x in expected])
    errors = torch.stack(
        [_rms(x.float() - y.float()) for x, y in zip(actual, expected, strict=True)]
    )
    floor = (magnitudes.median() / 1000).clamp_min(1e-30)
    worst = (errors / magnitudes.maximum(floor)).max().item()
    return math.inf if math.isnan(worst) else worst


def _rms(x: Tensor) -> Tensor:
    return x.detach().square().mean().sqrt()


def _build(workload: Workload, setting: Setting, backend: str | None) -> Case:
    """Every call gives the same data."""
    torch.manual_seed(0)
    fn, args = workload.build(setting.device, setting.size)
    return torch.compile(fn, backend=backend, dynamic=False) if backend else fn, args


def _step(workload: Workload, fn: Callable[..., Any], args: Sequence[Any]) -> Callable[[], object]:
    leaves = [x for x in inputs_of(fn, args) if x.requires_grad]
    gradient = functools.cache(_gradient)

    def step() -> None:
        run_step(fn, args, workload.backward, lambda x: gradient(x.shape, x.dtype, x.device))
        for leaf in leaves:
            leaf.grad = None  # or the next step would pay for adding to it

    return step


def _copy_step(workload: Workload, setting: Setting) -> Callable[[], object]:
    """A copy that moves the workload's floor: its inputs read once, its results written once."""
    recorded = json.loads((Path(__file__).parents[1] / "inductor_h100.json").read_text())
    floor = recorded["workloads"][workload.name]["floor_bytes"] if setting.size == "full" else 1024
    source = torch.randn(floor // 8, device=setting.device)
    return functools.partial(torch.empty_like(source).copy_, source)


def _results(workload: Workload, setting: Setting, backend: str | None) -> list[Tensor]:
    """Outputs, gradients and inputs after one step, with dropout turned off."""
    fn, args = _build(workload, setting, backend)
    with ExitStack() as stack:
        if workload.dropout:
            torch.compiler.reset()
            stack.enter_context(mock.patch.object(nn.functional, "dropout", _no_dropout))
            if isinstance(fn, nn.Module):
                fn.eval()
        outputs = run_step(
            fn, args, workload.backward, lambda x: _gradient(x.shape, x.dtype, x.device)
        )
    inputs = inputs_of(fn, args)
    return [*outputs, *(x.grad for x in inputs if x.grad is not None), *inputs]


def _no_dropout(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x


def _gradient(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(1)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)
