"""Each case of `cases`, with the H100's schedules. Under `strict`, a fallback is an error."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.differential import cases, runner
from tests.launches import recording

CASES = {name: case for name, case in vars(cases).items() if isinstance(case, runner.Case)}


def count_launches(name, device):
    options = {"target": "h100", "strict": True, "interpret": device == "cpu"}
    backend = functools.partial(torch._dynamo.lookup_backend("accy"), options=options)
    with recording() as launches:
        runner.check(CASES[name], runner.Watched(backend), device)
    return len(launches)


def test_no_case_is_lost():
    assert len(CASES) == 60


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    if device.type == "cuda" and CASES[name].raises:  # a device-side assertion spoils the process
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            assert child.submit(count_launches, name, "cuda").result() > 0
    else:
        assert count_launches(name, device.type) > 0
