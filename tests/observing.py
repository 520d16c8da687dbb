"""Lets a test see which kernels the interpreter ran, and what they read and wrote.

Importing it hooks the interpreter. Outside `observe`, the hooks change nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from torch_accy.artifact import KernelSource
from torch_accy.runtime.interpreter import launch as launching
from torch_accy.runtime.interpreter.memory import Memory


@dataclass(frozen=True)
class Traffic:
    """Bytes moved through one pointer in one launch. An atomic is a load and a store."""

    loaded: int
    stored: int
    distinct_loaded: int
    distinct_stored: int


@dataclass(frozen=True)
class LaunchRecord:
    source: KernelSource
    blocks: int
    traffic: Mapping[str, Traffic]  # by the name of each pointer parameter


@dataclass(frozen=True)
class Observer:
    records: list[LaunchRecord]
    reverse: bool


OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
_MEMORIES: ContextVar[list | None] = ContextVar("memories", default=None)  # of an observed launch


@contextmanager
def observe(*, reverse: bool = False) -> Iterator[list[LaunchRecord]]:
    """Yields a list that gets a record of each interpreted launch in this context.

    With `reverse`, programs run last to first, which shows a kernel that depends on their order.
    """
    observer = Observer([], reverse)
    token = OBSERVERS.set((*OBSERVERS.get(), observer))
    try:
        yield observer.records
    finally:
        OBSERVERS.reset(token)


class _Counted(Memory):
    def __init__(self, *args):
        super().__init__(*args)
        self._requested = self._touched = None
        if (memories := _MEMORIES.get()) is not None:
            memories.append(self)
            self._requested = {"load": 0, "store": 0}
            self._touched = {kind: np.zeros(self.elements.size, bool) for kind in self._requested}

    def access(self, kind, offsets):
        super().access(kind, offsets)
        if self._touched:
            self._requested[kind] += offsets.size
            self._touched[kind][offsets] = True

    def traffic(self):
        distinct = (int(np.count_nonzero(touched)) for touched in self._touched.values())
        return Traffic(*(self.width * n for n in (*self._requested.values(), *distinct)))


def _run_launch(launch, tensors, numbers, programs, real=launching.run_launch):
    observers, memories = OBSERVERS.get(), []
    programs = programs[::-1] if any(observer.reverse for observer in observers) else programs
    token = _MEMORIES.set(memories if observers else None)
    try:
        real(launch, tensors, numbers, programs)
    finally:
        _MEMORIES.reset(token)
    memories.sort(key=lambda memory: memory.name.startswith("table["))  # the parameters first
    for observer in observers:
        traffic = {memory.name: memory.traffic() for memory in memories}
        observer.records.append(LaunchRecord(launch.source, launch.blocks, traffic))


launching.Memory, launching.run_launch = _Counted, _run_launch
