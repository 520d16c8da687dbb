"""Checks one workload against eager and times it, for one contender."""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_accy  # noqa: F401  Registers the backend where the package is not installed.
from benchmarks.gpu import peers
from benchmarks.gpu.timing import Timing, time_step
from benchmarks.workloads import WORKLOADS, Case, Size, Workload, inputs_of, run_step, tensors_in

COMPILERS = ("accy", "inductor")
CONTENDERS = (*COMPILERS, "eager", "copy")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
BF16_TOLERANCE = 2e-2
FP32_TOLERANCE = {"kernel": 5e-5, "model": 1e-3}
CALLS_BEFORE_A_REPLAY = 2  # one warms up, and one is captured

Step = Callable[[], object]


@dataclass(frozen=True)
class Setting:
    device: str
    size: Size
    inductor: str  # the backend that runs under that name
    mode: str = "default"  # of both compilers

    @property
    def captures(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def tunes(self) -> bool:
        return self.mode.startswith("max-autotune")

    def backend_of(self, contender: str) -> str | None:
        return {"accy": "accy", "inductor": self.inductor}.get(contender)

    def compile(self, fn: Callable[..., Any], args: Sequence[Any], backend: str) -> Any:
        """A CUDA graph would copy an argument that may move, and could not update one."""
        for x in tensors_in(args) if self.captures else ():
            torch._dynamo.mark_static_address(x)
        return torch.compile(fn, backend=backend, mode=self.mode, dynamic=False)

    def begin_step(self) -> None:
        if self.captures:
            torch.compiler.cudagraph_mark_step_begin()

    def clock(self) -> float:
        """Seconds, once the device has done all that it was given."""
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()


ON_GPU = Setting("cuda", "full", "inductor")
REHEARSAL = Setting("cpu", "small", "aot_eager")


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    first_call_seconds: float  # compilation included
    # By `relative_error`, for a contender that is checked.
    error: float = 0.0
    tolerance: float = 0.0
    # For one step, and only on a GPU.
    peak_bytes: int | None = None
    replays: int | None = None  # of CUDA graphs, in a mode that captures them


def measure(name: str, contender: str, setting: Setting) -> Measurement:
    workload = WORKLOADS[name]
    torch.compiler.reset()
    if contender == "copy":
        return observe(_copy_step(workload, setting), setting, setting.clock(), hide_host=True)
    if contender == peers.LIGER:
        return _measure_peer(peers.with_liger(workload), peers.fitted(workload), setting)

    backend = setting.backend_of(contender)
    found = _observe(workload, setting, backend)
    if backend is None:
        return found
    return _checked(found, workload, *(_results(workload, setting, b) for b in (backend, None)))


def _measure_peer(theirs: Workload, plain: Workload, setting: Setting) -> Measurement:
    """A peer may write over its inputs, so they are put back between steps, and not compared."""
    found = _observe(theirs, setting, None, restores=True)
    return _checked(found, plain, *(_outcome(w, setting, None)[0] for w in (theirs, plain)))


def _observe(
    workload: Workload, setting: Setting, backend: str | None, *, restores: bool = False
) -> Measurement:
    fn, args = build(workload, setting)
    restore = _restorer(inputs_of(fn, args) if restores else [])
    started = setting.clock()
    step = step_of(workload, setting, setting.compile(fn, args, backend) if backend else fn, args)
    return observe(step, setting, started, hide_host=workload.kind == "kernel", prepare=restore)


def observe(
    step: Step, setting: Setting, started: float, *, hide_host: bool, prepare: Step = lambda: None
) -> Measurement:
    """Times the first step, which began at `started`, watches the next two, and times the rest.

    A replay allocates nothing, so the peak has to include the step that is captured.
    """
    step()
    first_call_seconds = setting.clock() - started
    with _peak_bytes(setting.device) as peak:
        for _ in range(CALLS_BEFORE_A_REPLAY):
            prepare()
            with replayed_graphs() as graphs:
                step()
        peak_bytes = peak()
    timing = time_step(step, setting.device, hide_host=hide_host, prepare=prepare)
    replays = len(graphs) if setting.captures and setting.device == "cuda" else None
    return Measurement(timing, first_call_seconds, peak_bytes=peak_bytes, replays=replays)


@contextmanager
def _peak_bytes(device: str) -> Iterator[Callable[[], int | None]]:
    if device != "cuda":
        yield lambda: None
        return
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield lambda: torch.cuda.max_memory_allocated() - before


@contextmanager
def replayed_graphs() -> Iterator[list[int]]:
    """Yields a list that gets the `id` of each CUDA graph that is replayed, on any thread."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay

    def noted(graph: torch.cuda.CUDAGraph) -> None:
        graphs.append(id(graph))
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", noted):
        yield graphs


def _checked(
    found: Measurement, workload: Workload, actual: list[Tensor], expected: list[Tensor]
) -> Measurement:
    in_bf16 = any(x.dtype == torch.bfloat16 for x in expected)
    tolerance = BF16_TOLERANCE if in_bf16 else FP32_TOLERANCE[workload.kind]
    return replace(found, error=relative_error(actual, expected), tolerance=tolerance)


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


def build(workload: Workload, setting: Setting) -> Case:
    """Every call gives the same data."""
    torch.manual_seed(0)
    return workload.build(setting.device, setting.size)


def step_of(
    workload: Workload, setting: Setting, fn: Callable[..., Any], args: Sequence[Any]
) -> Step:
    leaves = [x for x in inputs_of(fn, args) if x.requires_grad]

    @functools.cache
    def gradient(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A loss gets 1, as from `backward()`. A peer may have a shortcut for that."""
        values = _gradient(shape, dtype, device)
        return values if shape else values.fill_(1)

    def step() -> None:
        setting.begin_step()
        run_step(fn, args, workload.backward, lambda x: gradient(x.shape, x.dtype, x.device))
        for leaf in leaves:
            leaf.grad = None  # or the next step would pay for adding to it

    return step


def floor_bytes(name: str, setting: Setting) -> int:
    """The least that a workload moves: its inputs read once, and its results written once."""
    recorded = json.loads((Path(__file__).parents[1] / "inductor_h100.json").read_text())
    return recorded["workloads"][name]["floor_bytes"] if setting.size == "full" else 1024


def _copy_step(workload: Workload, setting: Setting) -> Step:
    source = torch.randn(floor_bytes(workload.name, setting) // 8, device=setting.device)
    return functools.partial(torch.empty_like(source).copy_, source)


def _results(workload: Workload, setting: Setting, backend: str | None) -> list[Tensor]:
    results, inputs = _outcome(workload, setting, backend)
    return results + inputs


def _outcome(
    workload: Workload, setting: Setting, backend: str | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and gradients, and then the inputs, after one step with dropout turned off."""
    fn, args = build(workload, setting)
    fn = setting.compile(fn, args, backend) if backend else fn
    inputs = inputs_of(fn, args)
    with ExitStack() as stack:
        if workload.dropout:
            torch.compiler.reset()
            stack.enter_context(mock.patch.object(nn.functional, "dropout", _no_dropout))
            if isinstance(fn, nn.Module):
                fn.eval()
        if backend and setting.captures:
            _capture_on_other_values(step_of(workload, setting, fn, args), inputs)
        setting.begin_step()
        outputs = run_step(
            fn, args, workload.backward, lambda x: _gradient(x.shape, x.dtype, x.device)
        )
    gradients = [x.grad for x in inputs if x.grad is not None]
    return [x.detach().clone() for x in outputs + gradients], inputs  # out of a graph's memory


def _capture_on_other_values(step: Step, inputs: list[Tensor]) -> None:
    """The next step is then a replay, and is wrong if it reads or leaves anything stale."""
    restore = _restorer(inputs)
    with torch.no_grad():
        for x in filter(torch.is_floating_point, inputs):
            x.mul_(0.5)
    for _ in range(CALLS_BEFORE_A_REPLAY):
        step()
    restore()


def _restorer(tensors: list[Tensor]) -> Step:
    """A function that gives the tensors the values that they have now."""
    saved = [x.detach().clone() for x in tensors]

    @torch.no_grad()
    def restore() -> None:
        for x, values in zip(tensors, saved, strict=True):
            x.copy_(values)

    return restore


def _no_dropout(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x


def _gradient(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(1)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)
