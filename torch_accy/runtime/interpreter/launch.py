"""One interpreted launch: the arguments, then each program in turn."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_accy.runtime.executor import Scalars, Sizes, Tensors
from torch_accy.artifact import Chooser, KernelSource, Launch, Parameter
from torch_accy.runtime import executor, triton_private
from torch_accy.runtime.executor import Host, Kernel, executor.check_launch, executor.check_numbers
from torch_accy.runtime.interpreter.builder import Pointers
from torch_accy.runtime.interpreter.language import translate
from torch_accy.runtime.interpreter.memory import Memory
from torch_accy.runtime.interpreter.observation import OBSERVERS, LaunchRecord
from torch_accy.runtime.interpreter.values import BUILDER, Value, scalar
from torch_accy.runtime.module import TRITON_LOCK, define


@dataclass(frozen=True)  # it is a part of the cache's key
class Interpreter:
    builds, clock = False, None

    def settle(self, launch: Launch) -> Launch:
        return launch

    def kernel(self, choose: Chooser) -> Kernel:
        remembered = lru_cache(executor.executor.REMEMBERED_CHOICES)(choose)

        def run(stream: int, tensors: Tensors, sizes: Sizes = (), scalars: Scalars = ()) -> None:
            aligned = all(tensor.data_ptr() % executor.ALIGNMENT == 0 for tensor in tensors)
            launch = remembered(aligned, sizes)
            if launch.blocks != 0:
                executor.check_numbers(launch.source, executor.check_launch(launch, sizes), scalars)
                self._launch(launch, tensors, sizes + scalars)

        return run

    def bind(self, host: Host) -> Callable[[list[Any]], Any]:
        return lambda args: host(args, 0)

    def _launch(
        self, launch: Launch, tensors: Tensors, numbers: Scalars
    ) -> None:
        source, observers = launch.source, OBSERVERS.get()
        pointers = [p for p in source.parameters if p.type.startswith("*")]
        listed: dict[int, list[Memory]] = defaultdict(list)
        if launch.table:
            words = launch.table.filled(map(Tensor.data_ptr, tensors))
            addresses = words[-len(tensors) :]
            for number, (tensor, address) in enumerate(zip(tensors, addresses, strict=True)):
                entry = Parameter(f"table[{number}]", f"*i{8 * tensor.element_size()}")
                listed[address].append(Memory(source, entry, tensor, counted=bool(observers)))
            tensors = (torch.from_numpy(np.array(words, np.int64)),)
        memories = [
            Memory(source, parameter, tensor, counted=bool(observers))
            for parameter, tensor in zip(pointers, tensors, strict=True)
        ]
        programs = range(launch.blocks)
        if any(observer.reverse for observer in observers):
            programs = programs[::-1]

        with TRITON_LOCK, np.errstate(all="ignore"):
            function, types = _prepare(source)
            arguments = list(map(_argument, (*memories, *numbers), types))
            BUILDER.grid_dim = (launch.blocks, 1, 1)
            BUILDER.has_checks, BUILDER.listed = source.has_checks, listed
            for program in programs:
                BUILDER.grid_idx = (program, 0, 0)
                function(*arguments)
            BUILDER.listed = {}

        memories += itertools.chain(*listed.values())
        for observer in observers:
            traffic = {memory.name: memory.traffic() for memory in memories}
            observer.records.append(LaunchRecord(source, launch.blocks, traffic))


@cache
def _prepare(source: KernelSource) -> tuple[Callable[..., None], list[Any]]:
    return translate(define(source)), [triton_private.parse_type(p.type) for p in source.parameters]


def _argument(given: Memory | int | float, dtype: Any) -> Value:
    if isinstance(given, Memory):
        return Value(Pointers(np.array([given.start], np.int64), dtype, given), dtype)
    return scalar(given, dtype)
