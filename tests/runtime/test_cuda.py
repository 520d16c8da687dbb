"""The launch path, down to the arguments that reach the driver."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.runtime.sources import COPY, SOFTMAX, source
from tests.standin_driver import on_standin
from torch_accy.artifact import Launch
from torch_accy.errors import InvalidArtifact
from torch_accy.runtime.cuda import CudaDevice

EVERY_TYPE = source(
    "x:*fp64 flags:*i1 narrow:i32 wide:i64 double:fp64 single:fp32 count:i32",
    "tl.store(x + narrow + wide + count, double + single, tl.load(flags))",
    threads=256,
)


def program(choose, index=0):
    """A host function that passes its arguments to one kernel."""
    device = CudaDevice(index)
    kernel = device.kernel(choose)
    bound = device.bind(lambda args, stream: kernel(stream, *args))
    return lambda *args: bound(list(args))


def always(source, blocks=1):
    return lambda aligned, sizes: Launch(source, blocks)


def copy_arguments():
    return (torch.zeros(8), torch.zeros(8)), (8,)


@on_standin
def test_every_argument_arrives(driver):
    x, flags = torch.zeros(4, dtype=torch.float64)[1:], torch.zeros(4, dtype=torch.bool)
    program(always(EVERY_TYPE, 2**31 - 1))((x, flags), (-(2**31), 2**40 + 3), (0.1, 1.5, -7))

    (launch,) = driver.launches
    assert launch.arguments == (x.data_ptr(), flags.data_ptr(), -(2**31), 2**40 + 3, 0.1, 1.5, -7)
    assert (launch.grid, launch.block) == ((2**31 - 1, 1, 1), (256, 1, 1))
    assert not any(launch.scratch)


@on_standin
def test_shared_memory_is_requested(driver):
    x = torch.zeros(2, 8).bfloat16()
    program(always(SOFTMAX))((x, x), (2, 8))
    (launch,) = driver.launches
    assert launch.shared == launch.function.cubin.shared_bytes > 0


@on_standin
def test_the_stream_is_read_on_each_call(driver):
    run = program(always(COPY))
    for stream in (0, 0x7F00_1234_5678, 5):
        driver.streams = {0: stream, 1: 99}
        run(*copy_arguments())
    assert [launch.stream for launch in driver.launches] == [0, 0x7F00_1234_5678, 5]


@on_standin
def test_each_device_gets_its_own_build_and_the_current_one_is_restored(driver):
    driver.streams = {0: 10, 1: 11}
    for index in (1, 0, 1):
        program(always(COPY), index)(*copy_arguments())
        assert driver.device == 0
    seen = [(x.device, x.function.arch, x.stream) for x in driver.launches]
    assert seen == [(1, 80, 11), (0, 90, 10), (1, 80, 11)]


@on_standin
def test_the_device_is_restored_after_an_error(driver):
    def host(args, stream):
        raise KeyError(driver.device)

    with pytest.raises(KeyError, match="1"):
        CudaDevice(1).bind(host)([])
    assert driver.device == 0


@pytest.mark.parametrize("index", [0, 1])
@on_standin
def test_a_thread_without_a_context_can_load_and_launch(driver, index):
    run = program(always(source("x:*fp32", "tl.store(x, 1.0)", name="on_a_thread")), index)
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run, (torch.zeros(1),)).result()
    assert [launch.device for launch in driver.launches] == [index, index]


@on_standin
def test_variants_are_picked_on_each_call_and_loaded_on_first_use(driver):
    variants = {
        aligned: source(f"x:*fp32:{multiple} y:*fp32 n:i32", "tl.store(x + n, tl.load(y))")
        for aligned, multiple in [(True, 16), (False, 1)]
    }
    asked = []

    def choose(aligned, sizes):
        asked.append((aligned, sizes))
        return Launch(variants[aligned], sizes[0])

    run, x = program(choose), torch.zeros(16)
    run((x, x[4:]), (2,))
    assert [function.source for function in driver.loads] == [variants[True]]
    for y, n in [(x[2:], 2), (x, 3), (x, 2)]:
        run((x, y), (n,))

    assert asked == [(True, (2,)), (False, (2,)), (True, (3,))]
    assert len(driver.loads) == 2
    assert [(x.function.source, x.grid[0]) for x in driver.launches] == [
        (variants[aligned], n) for aligned, n in [(True, 2), (False, 2), (True, 3), (True, 2)]
    ]


@on_standin
def test_equal_sources_are_loaded_once_and_stay_loaded(driver):
    for _ in range(2):
        program(always(source("x:*fp32", "tl.store(x, 2.0)")))((torch.zeros(1),))
        gc.collect()
    assert (len(driver.loads), len(driver.launches)) == (1, 2)


@on_standin
def test_zero_blocks_build_and_launch_nothing(driver):
    program(always(source("x:*fp32", "tl.store(x, 3.0)"), blocks=0))((torch.zeros(0),))
    assert driver.loads == driver.launches == []


@pytest.mark.parametrize(
    ("blocks", "sizes", "message"),
    [
        (1, (2**31, 0), "narrow = 2147483648 does not fit i32"),
        (1, (0, 2**63), "wide = .* does not fit i64"),
        (2**32 + 1, (0, 0), "a grid cannot have"),
    ],
)
@on_standin
def test_no_integer_wraps(driver, blocks, sizes, message):
    x = torch.zeros(1)
    with pytest.raises(InvalidArtifact, match=message):
        program(always(EVERY_TYPE, blocks))((x, x), sizes, (0.0, 0.0, 0))
    assert driver.launches == []
