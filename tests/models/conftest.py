import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.delenv("TORCH_ACCY_TARGET", raising=False)
