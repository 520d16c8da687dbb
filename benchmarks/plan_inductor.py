"""Writes what Inductor would launch on an H100 for each workload. Needs no GPU.

Runs the default ``torch.compile`` on fake CUDA tensors. The wrapper code Inductor generates is
executed with each Triton kernel replaced by a recorder, so nothing runs on a device.
"""

# ruff: noqa: E402
from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks import pretend_h100

pretend_h100.install()  # before Dynamo and Inductor bind the functions of torch.cuda
pretend_h100.fold_inductors_constants_on_cpu()

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_combo_kernel import ComboKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.held_out import HELD_OUT
from benchmarks.memory import PeakMemory
from benchmarks.traffic import Launch, LaunchLog, distinct_bytes
from benchmarks.workloads import WORKLOADS, Workload, inputs_of, run_step, tensors_in


@dataclass(frozen=True)
class Access:
    """One load or store in a generated kernel; ``loop`` tells the kernel's loops apart."""

    buffer: str
    is_store: bool
    region: object
    elements: int
    loop: int


def _access(kernel: Any, buffer: str, index: Any, is_store: bool) -> Access:
    axes = kernel.range_tree_nodes
    if kernel.is_indirect_indexing(index):
        # One element for each point of the node's own iteration space.
        elements = math.prod(int(n) for ranges in kernel.current_node.get_ranges() for n in ranges)
        region: object = index
    else:
        elements = math.prod(int(axes[s].length) for s in index.free_symbols if s in axes)
        region = (index.subs(dict.fromkeys(index.free_symbols, 0)), elements)
    loops_finished = sum("r0_offset in " in str(line) for line in kernel.body._lines)
    return Access(buffer, is_store, region, elements, loops_finished)


def _bytes(accesses: Sequence[Access]) -> int:
    regions: dict[str, dict[object, int]] = defaultdict(dict)
    for a in accesses:
        regions[a.buffer][a.region] = a.elements
    return sum(
        min(sum(found.values()), int(V.graph.get_numel(name))) * V.graph.get_dtype(name).itemsize
        for name, found in regions.items()
    )


def _kernel_launch(name: str, kernels: Sequence[Any]) -> Launch:
    read = written = reread = 0
    for kernel in kernels:
        removed = V.graph.removed_buffers | kernel.removed_buffers
        accesses = [a for a in kernel.accesses.values() if a.buffer not in removed]
        stores = [a for a in accesses if a.is_store]
        loads = [a for a in accesses if not a.is_store]
        own = {a.buffer for a in stores}
        once = _bytes([a for a in loads if a.buffer not in own])
        by_loop = sum(_bytes([a for a in loads if a.loop == n]) for n in {a.loop for a in loads})
        scratch = sum(int(w.count) * w.dtype.itemsize for w in kernel.args.workspace_args)
        read += once
        written += _bytes(stores) + scratch
        reread += by_loop - once
    return Launch(name, True, read, written, reread)


@dataclass
class Plan:
    """Collects Inductor's generated code and the launches it makes."""

    launches: list[Launch] = field(default_factory=list)
    wrappers: list[str] = field(default_factory=list)
    kernels: dict[str, tuple[str, str]] = field(default_factory=dict)  # body -> name, source
    overhead_seconds: float = 0.0
    memory: PeakMemory = field(default_factory=PeakMemory)
    pending: dict[str, deque[Launch]] = field(default_factory=lambda: defaultdict(deque))

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        started = time.process_time()
        yield
        self.overhead_seconds += time.process_time() - started

    def load_wrapper(self, graph: Any) -> ModuleType:
        source = graph.codegen()[0].value
        self.wrappers.append(source)
        calls, self.pending = self.pending, defaultdict(deque)
        log = LaunchLog()

        def define(name: str, code: str, **_: object) -> SimpleNamespace:
            self.kernels[code.replace(name, "kernel").split("@triton.jit", 1)[1]] = name, code
            return SimpleNamespace(run=lambda *a, **k: log.launches.append(calls[name].popleft()))

        def allocate(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

        def view(t: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
            return t.as_strided(size, stride, t.storage_offset() + offset)

        module = ModuleType("wrapper")
        module.__file__ = __file__
        names = vars(module)
        names.update(graph.constants)
        compiler = SimpleNamespace(triton=define, wait=lambda scope: None)
        with mock.patch("torch._inductor.async_compile.AsyncCompile", lambda: compiler):
            exec(source, names)
        names.update(empty_strided_cuda=allocate, reinterpret_tensor=view)
        for name in list(names):
            if name.startswith("assert_") or name == "get_raw_stream":
                names[name] = lambda *a, **k: None
            elif name.startswith("copy_if_misaligned"):
                names[name] = lambda t: t
        call = names["call"]

        def replay(args: list[Any]) -> Any:
            with self.off_the_clock(), log, self.memory:
                result = call(args)
            assert not any(calls.values()), "a generated kernel was never launched"
            self.launches += log.launches
            return result

        names["call"] = replay
        graph.cache_key, graph.cache_path, graph.cache_linemap = "wrapper", __file__, []
        return module

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def after(owner: type, method: str, observe: Callable[..., None]) -> Any:
            original = getattr(owner, method)

            def observed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                with self.off_the_clock():
                    observe(result, *args)
                return result

            return mock.patch.object(owner, method, observed)

        def accessed(value: Any, kernel: Any, buffer: str, index: Any, *_: object) -> None:
            # A store returns nothing. A load that returns a known variable emitted no code.
            found = _access(kernel, buffer, index, is_store=value is None)
            key = found if value is None else str(value)
            vars(kernel).setdefault("accesses", {}).setdefault(key, found)

        def called(_: None, kernel: Any, name: str, *rest: object) -> None:
            parts = getattr(kernel, "sub_kernels", [kernel])
            self.pending[name].append(_kernel_launch(name, parts))

        with (
            after(TritonKernel, "load", accessed),
            after(TritonKernel, "store", accessed),
            after(TritonKernel, "store_reduction", accessed),
            after(TritonKernel, "call_kernel", called),
            after(ComboKernel, "call_kernel", called),
            mock.patch.object(GraphLowering, "compile_to_module", lambda g: self.load_wrapper(g)),
            mock.patch("torch._inductor.output_code.maybe_realign_inputs", lambda *a, **k: None),
            # Padding a matmul's shape is decided by timing it, which needs the device.
            config.patch(force_disable_caches=True, shape_padding=False, compile_threads=1),
        ):
            yield


def _traffic(launches: Sequence[Launch]) -> int:
    return sum(launch.read + launch.written for launch in launches)


def _eager_and_floor(workload: Workload) -> dict[str, Any]:
    with FakeTensorMode():
        fn, args = workload.build("cuda", "full")
        inputs = inputs_of(fn, args)
        seeds: list[Tensor] = []

        def make_grad(out: Tensor) -> Tensor:
            with _disable_current_modes(), out.fake_mode:  # `explain` takes these as given too
                seeds.append(torch.empty_like(out))
            return seeds[-1]

        with LaunchLog() as log, PeakMemory() as memory:
            outputs = run_step(fn, args, workload.backward, make_grad)
        # An input counts as far as eager touches it: a table by the rows gathered, say.
        sizes = distinct_bytes(inputs)
        results = [*seeds, *outputs, *tensors_in([t.grad for t in inputs])]
        floor = (sizes & log.read) + (sizes & log.written) + distinct_bytes(results)
        return {
            "eager": {
                "launches": len(log.launches),
                "bytes": _traffic(log.launches),
                "peak_bytes": memory.peak,
            },
            "floor_bytes": floor.total(),
        }


def make_plan(workload: Workload) -> tuple[Plan, float]:
    """Returns Inductor's plan and the CPU seconds it took to make."""
    torch._dynamo.reset()
    plan = Plan()
    with FakeTensorMode(allow_non_fake_inputs=True), plan.recording():
        fn, args = workload.build("cuda", "full")
        compiled = torch.compile(fn, fullgraph=True, dynamic=False)
        started = time.process_time()
        run_step(compiled, args, workload.backward, torch.empty_like)
        return plan, time.process_time() - started - plan.overhead_seconds


def build_cubins(plan: Plan) -> dict[str, float]:
    """Compiles each kernel for sm_90 in every configuration Inductor would time, uncached."""
    cubins, started = 0, sum(os.times()[:4])  # the children are ptxas
    with (
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"),
        config.patch(force_disable_caches=True),
    ):
        for name, source in plan.kernels.values():
            kernel = getattr(PyCodeCache.load(source, set_sys_modules=True), name)
            kernel.precompile(warm_cache_only=True)
            cubins += len(kernel.compile_results)
        PyCodeCache.cache_clear()
    return {"cubins": cubins, "cubin_seconds": round(sum(os.times()[:4]) - started, 2)}


def measure(workload: Workload, dump: Path | None, cubins: bool) -> dict[str, Any]:
    plan, seconds = make_plan(workload)
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        for number, source in enumerate(plan.wrappers):
            (dump / f"{workload.name}.{number}.py").write_text(source)
    generated = [launch for launch in plan.launches if launch.generated]
    library = [launch for launch in plan.launches if not launch.generated]
    return {
        "backward": workload.backward,
        "inductor": {
            "launches": len(plan.launches),
            "generated_launches": len(generated),
            "library_launches": len(library),
            "distinct_kernels": len(plan.kernels),
            "bytes": _traffic(plan.launches),
            "generated_bytes": _traffic(generated),
            "library_bytes": _traffic(library),
            "reread_bytes": sum(launch.reread for launch in generated),
            "peak_bytes": plan.memory.peak,
            "compile_seconds": round(seconds, 2),
            **(build_cubins(plan) if cubins else {}),
            "library_calls": dict(Counter(launch.name for launch in library)),
        },
        **_eager_and_floor(workload),
        "plan": [
            f"{x.name[:60]} read={x.read} written={x.written} reread={x.reread}"
            for x in plan.launches
        ],
    }


def table(results: dict[str, Any]) -> str:
    rows = [
        "| workload | launches gen+lib | kernels | gen MB | lib MB | re-read MB | compile s "
        "| cubin s | eager launches | eager MB | floor MB |",
        "|---" + "|--:" * 10 + "|",
    ]
    for name, result in results.items():
        ours, eager = result["inductor"], result["eager"]
        cells = [
            name + "*" * result["backward"],
            f"{ours['generated_launches']}+{ours['library_launches']}",
            ours["distinct_kernels"],
            *(round(ours[f"{part}_bytes"] / 1e6) for part in ("generated", "library", "reread")),
            f"{ours['compile_seconds']:.1f}",
            f"{ours['cubin_seconds']:.1f}" if "cubins" in ours else "-",
            eager["launches"],
            round(eager["bytes"] / 1e6),
            round(result["floor_bytes"] / 1e6),
        ]
        rows.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to plan (default: all)")
    parser.add_argument("--out", type=Path, help="write the figures to this JSON file")
    parser.add_argument("--dump", type=Path, help="write Inductor's generated code to this folder")
    parser.add_argument("--cubins", action="store_true", help="also time Triton and ptxas (slow)")
    options = parser.parse_args()
    known = WORKLOADS | HELD_OUT
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(known)}")

    measure(WORKLOADS["bias_gelu"], None, options.cubins)  # pays the one-time start-up costs
    results = {}
    for name in options.names or known:
        print(name, file=sys.stderr)
        results[name] = measure(known[name], options.dump, options.cubins)
    print(table(results))
    if options.out:
        versions = {name: version(name) for name in ("torch", "triton", "transformers")}
        report = {"device": f"pretend {pretend_h100.H100.name}", **versions, "workloads": results}
        options.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
