"""Counts the peak memory of ATen operators, by the rule that `explain` uses."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.workloads import tensors_in


class PeakMemory(TorchDispatchMode):
    """The most bytes that CUDA storages made under this mode hold at once.

    It may be entered many times. An operator's own scratch memory is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages(tensors_in((args, kwargs)))
        if new := {s: n for s, n in _storages(tensors_in(result)).items() if s not in given}:
            self._live = {s: n for s, n in self._live.items() if not s.expired()} | new
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def _storages(tensors: Iterable[Tensor]) -> dict[StorageWeakRef, int]:
    storages = (t.untyped_storage() for t in tensors if t.is_cuda)
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}
