"""Runs the kernel tests on CUDA, then checks and times workloads beside eager, Inductor and a copy.

It needs no network and no installation. Results are written after each measurement, and the command
stops when its time is spent. It fails unless the tests pass and every workload matches eager.
"""

from __future__ import annotations

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
import triton

from benchmarks.gpu import tensor_cores
from benchmarks.gpu.measure import CONTENDERS, ON_GPU, REHEARSAL, Measurement, Setting, measure
from benchmarks.gpu.results import NO_MEASUREMENT, Missing, Results, cell
from benchmarks.gpu.worker import Worker
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "benchmarks" / "results"
SHARE_FOR_TESTS = 0.4  # of the whole time
SHARE_FOR_ONE_MEASUREMENT = 0.25


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads (default: all, kernels and models)")
    parser.add_argument("--only", choices=("kernel", "model"), help="one kind of workload")
    parser.add_argument(
        "--tensor-cores",
        action="store_true",
        help="instead, time attention and products beside FlexAttention, SDPA and cuBLAS",
    )
    parser.add_argument("--no-tests", action="store_true", help="skip the kernel tests")
    parser.add_argument("--seconds", type=float, default=540, help="time in all (default: 540)")
    parser.add_argument("--out", type=Path, help="folder for results (default: benchmarks/results)")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on small CPU tensors; this measures nothing"
    )
    options = parser.parse_args(argv)

    known = list(tensor_cores.PROBLEMS) if options.tensor_cores else _kinds_in_turn()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {known}")
    options.names = names = options.names or known
    if options.only and not options.tensor_cores:
        options.names = [name for name in names if WORKLOADS[name].kind == options.only]
    if not options.names:
        parser.error(f"none of {names} is a {options.only} workload")
    if not options.rehearse:
        options.out = options.out or RESULTS
    elif options.out and options.out.resolve().is_relative_to(RESULTS):
        parser.error("a rehearsal is no measurement, and may not write to the results folder")
    return options


def _kinds_in_turn() -> list[str]:
    """Models are spread among the kernels, so that a run that is cut short has some of each."""

    def progress(name: str) -> float:
        alike = [n for n, w in WORKLOADS.items() if w.kind == WORKLOADS[name].kind]
        return (alike.index(name) + 1) / len(alike)

    return sorted(WORKLOADS, key=progress)


def run_kernel_tests(setting: Setting, seconds: float) -> str:
    """A rehearsal only collects them: the quick tests run them on the CPU already."""
    command = [sys.executable, "-m", "pytest", "tests/kernels", "-q", "--device", setting.device]
    if setting == REHEARSAL:
        command += ["--collect-only", "-q"]
    elif find_spec("xdist"):
        command += ["-n", str(min(8, os.cpu_count() or 1))]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            return "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def attempt(
    worker: Worker,
    seconds: float,
    name: str,
    contender: str,
    setting: Setting,
    measure: Callable[[str, str, Setting], Measurement] = measure,
) -> Measurement | Missing:
    if seconds <= 0:
        return Missing("out of time")
    try:
        return worker.call(seconds, measure, name, contender, setting)
    except TimeoutError as error:
        return Missing("out of time", str(error))
    except ChildProcessError as error:
        print(error, file=sys.stderr)
        return Missing("failed", str(error))


def time_tensor_cores(options: argparse.Namespace, setting: Setting, deadline: float) -> bool:
    def one(name: str, contender: str) -> Measurement | Missing:
        left = min(deadline - time.monotonic(), options.seconds * SHARE_FOR_ONE_MEASUREMENT)
        return attempt(worker, left, name, contender, setting, tensor_cores.measure)

    worker, device = Worker(), NO_MEASUREMENT if options.rehearse else torch.cuda.get_device_name()
    try:
        return tensor_cores.compare(options.names, one, device, options.out)
    finally:
        worker.stop()


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    if not options.rehearse and not torch.cuda.is_available():
        print("No GPU found, so nothing was measured. Try --rehearse.", file=sys.stderr)
        return 1

    deadline = time.monotonic() + options.seconds
    setting = REHEARSAL if options.rehearse else ON_GPU
    if options.tensor_cores:
        return 0 if time_tensor_cores(options, setting, deadline) else 1
    results = Results(
        device=NO_MEASUREMENT if options.rehearse else torch.cuda.get_device_name(),
        versions={
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "CUDA": str(torch.version.cuda),
            "Python": platform.python_version(),
        },
        workloads={n: dict.fromkeys(CONTENDERS, Missing("out of time")) for n in options.names},
    )
    if not options.no_tests:
        results.tests = run_kernel_tests(setting, options.seconds * SHARE_FOR_TESTS)

    worker, label = Worker(), "rehearsal: " * options.rehearse
    try:
        for name, row in results.workloads.items():
            for contender in CONTENDERS:
                left = min(deadline - time.monotonic(), options.seconds * SHARE_FOR_ONE_MEASUREMENT)
                row[contender] = attempt(worker, left, name, contender, setting)
                print(f"{label}{name}, {contender}: {cell(row[contender])}", flush=True)
                if options.out:
                    results.write(options.out)
    finally:
        worker.stop()

    print(f"\n{results.markdown()}")
    return 0 if results.passed else 1


if __name__ == "__main__":
    sys.exit(main())
