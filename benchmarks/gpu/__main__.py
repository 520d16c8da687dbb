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
from importlib.util import find_spec
from pathlib import Path

import torch
import triton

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
    parser.add_argument("names", nargs="*", help="workloads (default: the kernel workloads)")
    parser.add_argument("--models", action="store_true", help="add the model workloads")
    parser.add_argument("--no-tests", action="store_true", help="skip the kernel tests")
    parser.add_argument("--seconds", type=float, default=540, help="time in all (default: 540)")
    parser.add_argument("--out", type=Path, help="folder for results (default: benchmarks/results)")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on small CPU tensors; this measures nothing"
    )
    options = parser.parse_args(argv)

    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    kinds = ["kernel"] * (not options.names) + ["model"] * options.models
    options.names += [n for n, w in WORKLOADS.items() if w.kind in kinds and n not in options.names]
    if not options.rehearse:
        options.out = options.out or RESULTS
    elif options.out and options.out.resolve().is_relative_to(RESULTS):
        parser.error("a rehearsal is no measurement, and may not write to the results folder")
    return options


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
    worker: Worker, seconds: float, name: str, contender: str, setting: Setting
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


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    if not options.rehearse and not torch.cuda.is_available():
        print("No GPU found, so nothing was measured. Try --rehearse.", file=sys.stderr)
        return 1

    deadline = time.monotonic() + options.seconds
    setting = REHEARSAL if options.rehearse else ON_GPU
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
