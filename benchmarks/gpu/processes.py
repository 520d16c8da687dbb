"""Gives each measurement its process, its cache folders and its share of the time."""

import gc
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from benchmarks.gpu.measure import COMPILERS, Measurement, Setting
from benchmarks.gpu.peers import LIGER
from benchmarks.gpu.results import OUT_OF_TIME, Missing, warm
from benchmarks.gpu.worker import Worker
from benchmarks.workloads import WORKLOADS

T = TypeVar("T")
CACHES = ("TORCH_ACCY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class Processes:
    """Only one works at a time, and none sees a cache that is older than the run."""

    def __init__(
        self, setting: Setting, scratch: Path, tuning_table: Path, deadline: float, each: float
    ) -> None:
        self._setting, self._scratch, self._deadline, self._each = setting, scratch, deadline, each
        self._tuning = {"TORCH_ACCY_TUNING_TABLE": str(tuning_table)} if setting.tunes else {}
        self._shared = self._worker("shared")
        self._peers = self._worker("peers", TRITON_INTERPRET=str(int(setting.device == "cpu")))

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def call(self, function: Callable[..., T], *args: Any) -> T | Missing:
        """Calls `function(*args, setting)` in the process that most measurements share."""
        return self._attempt(self._shared, function, *args)

    def measure(
        self, measure: Callable[..., Measurement], name: str, contenders: Sequence[str]
    ) -> Iterator[tuple[str, Measurement | Missing]]:
        """A compiler that also contends warm gets two new processes, on the same new folders."""
        fresh = {
            contender: self._worker(f"{name}-{compiler}")
            for compiler in COMPILERS
            if warm(compiler) in contenders
            for contender in (compiler, warm(compiler))
        }
        compiler_of = {warm(compiler): compiler for compiler in COMPILERS}
        failures: dict[str, Missing] = {}
        try:
            with ThreadPoolExecutor() as threads:  # they start side by side, before any is timed
                list(threads.map(lambda w: self._attempt(w, _load, name), fresh.values()))
            for contender in contenders:
                worker = fresh.get(contender, self._peers if contender == LIGER else self._shared)
                who = compiler_of.get(contender, contender)
                # After a cold start that did not finish, the next would not be a warm one.
                found = failures.get(who) or self._attempt(worker, measure, name, who)
                if isinstance(found, Missing):
                    failures[who] = Missing(found.status)
                if contender in fresh:
                    worker.stop()
                yield contender, found
        finally:
            _stop(list(fresh.values()))

    def stop(self) -> None:
        _stop([self._shared, self._peers])

    def _worker(self, caches: str, **variables: str) -> Worker:
        folders = {cache: str(self._scratch / caches / cache.lower()) for cache in CACHES}
        return Worker(folders | self._tuning | variables)

    def _attempt(self, worker: Worker, function: Callable[..., T], *args: Any) -> T | Missing:
        seconds = min(self.seconds_left, self._each)
        if seconds <= 0:
            return Missing(OUT_OF_TIME)
        try:
            return worker.call(seconds, _and_release, function, *args, self._setting)
        except TimeoutError as error:
            return Missing("too slow" if seconds == self._each else OUT_OF_TIME, str(error))
        except ChildProcessError as error:
            print(error, file=sys.stderr, flush=True)
            return Missing("failed", str(error))


def _stop(workers: list[Worker]) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(Worker.stop, workers))


def _load(name: str, setting: Setting) -> None:
    """Imports what the workload needs, and compiles nothing."""
    WORKLOADS[name].build("cpu", "small")


def _and_release(function: Callable[..., T], *args: Any) -> T:
    """A process that waits leaves the card's memory to the others."""
    result = function(*args)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return result
