"""What a host function needs from whatever runs its kernels."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor

from torch_accy.artifact import Chooser, KernelSource, Launch, Parameter
from torch_accy.errors import InvalidArtifact
from torch_accy.runtime.clock import Clock

ALIGNMENT = 16  # bytes in the widest access of one thread
REMEMBERED_CHOICES = 256  # for each kernel; symbolic sizes can take any number of values

Tensors = tuple[Tensor, ...]
Sizes = tuple[int, ...]
Scalars = tuple[int | float, ...]
Host = Callable[[list[Any], int], Any]
"""A generated host function. It takes the graph's arguments and a stream."""

_INTEGERS = {"i32": range(-(2**31), 2**31), "i64": range(-(2**63), 2**63)}


class Kernel(Protocol):
    def __call__(
        self, stream: int, tensors: Tensors, sizes: Sizes = (), scalars: Scalars = ()
    ) -> None: ...


class Executor(Protocol):
    @property
    def builds(self) -> bool:
        """Does `settle` take long enough to be started ahead?"""

    @property
    def clock(self) -> Clock | None:
        """None where times say nothing of a GPU."""

    def settle(self, launch: Launch) -> Launch:
        """Builds a launch. The result is that one, or a leaner one if it spills."""

    def kernel(self, choose: Chooser) -> Kernel:
        """A function that picks a variant on each call, and loads it on first use."""

    def bind(self, host: Host) -> Callable[[list[Any]], Any]:
        """A function that calls `host` on this executor's device and its current stream."""


def check_launch(launch: Launch, sizes: Sizes) -> tuple[Parameter, ...]:
    """Checks all that a choice fixes. Returns the parameters that are left: the scalars."""
    source = launch.source
    if not 0 <= launch.blocks < 2**31:
        raise InvalidArtifact(f"{source.name}: a grid cannot have {launch.blocks} blocks")
    numbers = tuple(p for p in source.parameters if not p.type.startswith("*"))
    check_numbers(source, numbers[: len(sizes)], sizes)
    return numbers[len(sizes) :]


def check_numbers(
    source: KernelSource, parameters: Iterable[Parameter], values: Iterable[int | float]
) -> None:
    """Triton's launcher wraps an integer that is too wide, and takes `multiple_of` on trust."""
    for parameter, value in zip(parameters, values, strict=True):
        if parameter.type not in _INTEGERS:
            continue
        if int(value) not in _INTEGERS[parameter.type]:
            raise InvalidArtifact(
                f"{source.name}: {parameter.name} = {value} does not fit {parameter.type}"
            )
        check_multiple(source, parameter, int(value))


def check_multiple(source: KernelSource, parameter: Parameter, value: int) -> None:
    if value % parameter.multiple_of:
        raise InvalidArtifact(
            f"{source.name}: {parameter.name} = {value} "
            f"is not a multiple of {parameter.multiple_of}"
        )
