"""Lets a test see which kernels ran, and what they read and wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch_accy.artifact import KernelSource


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
