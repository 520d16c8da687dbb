"""Compiles a function for one call, apart from what `torch.compile` knows of that function."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torch_accy import torch_private
from torch_accy.errors import AccyError


@contextmanager
def compiled_once(
    fn: Callable[..., Any], backend: Callable[..., Any], dynamic: bool | None
) -> Iterator[Callable[..., Any]]:
    """The backend's own errors come out without Dynamo's wrapping."""
    # This also frees the frames after a graph break from a limit that they have reached.
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    settings: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    try:
        with torch_private.passing_compilations(backend):
            yield torch.compile(_twin(fn), backend=backend, dynamic=dynamic, **settings)
    except Exception as error:
        if isinstance(failure := torch_private.compiler_failure(error), AccyError):
            raise failure from failure.__cause__
        raise


def _twin(fn: Any) -> Any:
    """The same callable with a code object of its own, which is where Dynamo keeps its cache."""
    fn = torch_private.uncompiled(fn)
    if isinstance(fn, types.FunctionType):
        twin = types.FunctionType(
            fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        )
        twin.__kwdefaults__ = fn.__kwdefaults__
        return twin
    if isinstance(fn, types.MethodType):
        return types.MethodType(_twin(fn.__func__), fn.__self__)
    if isinstance(fn, functools.partial):
        return functools.partial(_twin(fn.func), *fn.args, **fn.keywords)
    if isinstance(fn, nn.Module):
        module = torch_private.uncompiled_alias(fn)
        module.forward = _twin(module.forward)
        return module
    return fn
