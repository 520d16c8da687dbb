"""The options of a compilation, and how `torch.compile`'s `mode` and `options` become them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from torch_accy.errors import InvalidOption
from torch_accy.target import Target, requested_target

Numerics = Literal["default", "eager", "fast"]

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    """See docs/options.md."""

    target: str | Target = "auto"
    interpret: bool | None = None
    strict: bool = False
    numerics: Numerics = "default"
    chunk_logits: bool = False
    work_limit: int = 1_000_000
    check: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.target, Target):
            requested_target(self.target)
        self._require("interpret", isinstance(self.interpret, bool | None), "True, False or None")
        self._require("strict", isinstance(self.strict, bool), "True or False")
        self._require("numerics", self.numerics in get_args(Numerics), str(get_args(Numerics)))
        self._require("chunk_logits", isinstance(self.chunk_logits, bool), "True or False")
        self._require("check", isinstance(self.check, bool), "True or False")
        whole = type(self.work_limit) is int and self.work_limit > 0
        self._require("work_limit", whole, "a positive integer")

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise InvalidOption(f"option {name!r} cannot be {getattr(self, name)!r}; use {allowed}")

    @classmethod
    def parse(cls, mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
        if mode is not None and mode not in MODES:
            raise InvalidOption(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        known = [field.name for field in fields(cls)]
        for name in options or ():
            if name not in known:
                raise InvalidOption(f"unknown option {name!r}; choose from {', '.join(known)}")
        return cls(**options or {})
