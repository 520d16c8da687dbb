"""Dynamo's entry: `torch.compile(model, backend="accy")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_accy import pipeline
from torch_accy.autograd import Role, differentiate
from torch_accy.checking.probes import with_checks
from torch_accy.devices import device_of, executor_for
from torch_accy.failures import Stages
from torch_accy.options import Options
from torch_accy.overlap import guard_overlap


def accy(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. Every known `mode` compiles as "default" does.

    `name` is the label that newer versions of `torch.compile` pass on. It changes nothing.
    """
    parsed = Options.parse(mode, options)
    device = device_of(gm, example_inputs)
    executor = executor_for(device, example_inputs, parsed.interpret)
    if executor is None:
        return gm.forward

    def compile_graph(graph: GraphModule, role: Role, names: Sequence[str]) -> Any:
        plan = pipeline.make_plan(graph, device, parsed, names)
        if parsed.check:
            plan = with_checks(plan)
        # Dynamo guards the strides of what forward takes. Saved-tensor hooks come after that.
        trusted = role != "backward"
        stage = Stages(graph, device, parsed)
        return pipeline.load(plan, executor, trusts_inputs=trusted, stage=stage)

    compiled, mutated = differentiate(gm, example_inputs, device, parsed, compile_graph)
    return guard_overlap(compiled, gm.forward, example_inputs, mutated)
