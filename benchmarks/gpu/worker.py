"""Runs calls in another process, so that a hang or a broken CUDA context costs one measurement."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

T = TypeVar("T")
GRACE_SECONDS = 3


class Worker:
    """One process serves call after call, until one fails.

    It gets these environment variables before it imports the first call's module.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, seconds: float, function: Callable[..., T], *args: Any) -> T:
        """Raises `TimeoutError`, or `ChildProcessError` with the traceback."""
        process, pipe = self._running = self._running or _start(self._environment)
        try:
            pipe.send((function, args))
            if not pipe.poll(seconds):
                raise TimeoutError(f"no result within {seconds:.0f} s")
            failure, result = pipe.recv()
            if failure:
                raise ChildProcessError(failure)
        except (EOFError, ConnectionError):
            self.stop()
            raise ChildProcessError(f"the process ended with status {process.exitcode}") from None
        except BaseException:
            self.stop()
            raise
        return result

    def stop(self) -> None:
        if self._running:
            process, pipe = self._running
            self._running = None
            pipe.close()  # an idle process ends by itself
            process.join(GRACE_SECONDS)
            process.kill()
            process.join()


def _start(environment: dict[str, str]) -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, environment))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args = pipe.recv()
            try:
                pipe.send((None, function(*args)))
            except Exception:
                pipe.send((traceback.format_exc(), None))
            gc.collect()
