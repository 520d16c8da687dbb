"""`triton.language` as an interpreted kernel sees it."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice

from torch_accy.errors import InvalidArtifact
from torch_accy.runtime import triton_private
from torch_accy.runtime.interpreter import folds, hints, syntax
from torch_accy.runtime.interpreter.libdevice import STAND_INS
from torch_accy.runtime.interpreter.values import SEMANTIC, Value, adopt

# By identity, because Triton hashes a function by its text. An entry keeps its original alive.
_translations: dict[int, tuple[Any, Any]] = {
    id(original): (original, translation)
    for original, translation in (
        (tl.reduce, folds.reduce),
        (tl.associative_scan, folds.associative_scan),
        (triton_private.sum_combine, folds.add),
        (tl.range, syntax.typed_range),
        (tl.static_range, range),
        (tl.static_assert, hints.static_assert),
        (tl.multiple_of, hints.multiple_of),
        (tl.max_contiguous, hints.max_contiguous),
        *((getattr(libdevice, name), stand_in) for name, stand_in in STAND_INS.items()),
    )
}


def translate(original: Any) -> Any:
    """The interpreter's version of a module, a builtin or a `triton.jit` function."""
    if id(original) not in _translations:
        _translations[id(original)] = original, _translate(original)
    return _translations[id(original)][1]


def _translate(original: Any) -> Any:
    if isinstance(original, ModuleType):
        return _Module(original)
    if isinstance(original, triton_private.KernelInterface):
        return syntax.rewrite(original.fn, translate)
    if triton_private.is_builtin(original):
        return triton_private.bind_builtin(original, SEMANTIC, adopt)
    if inspect.getmodule(original) is libdevice:
        raise InvalidArtifact(f"the interpreter has no stand-in for libdevice.{original.__name__}")
    return original


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        member = vars(self)[name] = translate(getattr(self.__module, name))
        return member


def _on_first_use(function: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return translate(function)(*args, **kwargs)

    return method


for _name, _member in vars(tl.tensor).items():
    if isinstance(_member, triton_private.KernelInterface):
        setattr(Value, _name, _on_first_use(_member))
    elif triton_private.is_builtin(_member):
        setattr(Value, _name, translate(_member))
