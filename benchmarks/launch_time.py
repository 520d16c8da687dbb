"""The host's time for a graph of 100 kernels, beside `kernel[grid](...)` for the same kernels.

Both go through Triton's real launcher to a stand-in driver that does nothing, so a real driver's
own time for each launch comes on top of both. Both allocate each result. Needs gcc and no GPU.
"""

import statistics
import time
from collections.abc import Callable

import torch
import triton

from tests import stages
from tests.standin_driver import Driver
from torch_accy import pipeline, torch_private
from torch_accy.runtime.cuda import CudaDevice
from torch_accy.runtime.module import define

KERNELS, ROUNDS, CALLS = 100, 15, 20


def chain(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """Rows and columns in turn, so that nothing fuses."""
    for number in range(KERNELS):
        x = (x * gain).cumsum(number % 2)
    return x


def microseconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    for _ in range(CALLS):
        call()
    return (time.process_time() - started) / CALLS / KERNELS * 1e6


def main() -> None:
    driver = Driver()
    triton.runtime.driver.active.get_current_stream = lambda device: 0
    x, gain = torch.zeros(64, 256), torch.zeros(64, 256)
    plan = stages.plan_of(chain, x, gain)
    program = pipeline.load(plan, CudaDevice(0), trusts_inputs=True)
    program([x, gain])
    assert len(driver.launches) == len(plan.steps) == KERNELS

    jitted = {function.source: define(function.source) for function in driver.loads}
    sources = [(launch.function.source, launch.grid) for launch in driver.launches]
    launches = [(jitted[source], grid, source.threads // 32) for source, grid in sources]

    def through_triton() -> None:
        y = x
        for kernel, grid, warps in launches:
            out = torch_private.allocate_cpu((64, 256), (256, 1), torch.float32)
            kernel[grid](y, gain, out, num_warps=warps)
            y = out

    driver.stop_recording()
    through_triton()
    rounds = [
        (microseconds(lambda: program([x, gain])), microseconds(through_triton))
        for _ in range(ROUNDS)
    ]
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratios = sorted(a / b for a, b in rounds)
    print(f"torch {torch.__version__}, triton {triton.__version__}; CPU time for each kernel")
    print(f"accy {ours:.2f} us, kernel[grid](...) {theirs:.2f} us")
    print(f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
