import pytest
import torch

from tests.kernels.harness import Compiler
from tests.launches import recording
from torch_accy.lowering import template


@pytest.fixture
def accy(device):
    """A `Compiler` for the device under test."""
    torch.compiler.reset()
    with recording() as launches:
        yield Compiler(device, launches)


@pytest.fixture
def always_wide(monkeypatch):
    """Every kernel takes its variant with 64-bit indices."""
    monkeypatch.setattr(template, "NARROW_LIMIT", 0)
