"""Runs kernel source on CPU tensors, through Triton's front end and its interpreter's builder.

Nothing of Triton is patched: `language` makes a copy of each function, in whose scope `tl` is bound
to `builder`. The builder computes with numpy and reaches tensors through `memory`. It covers the
part of Triton's language that `triton_emit` writes.
"""

from torch_accy.runtime.interpreter.launch import Interpreter

__all__ = ["Interpreter"]
