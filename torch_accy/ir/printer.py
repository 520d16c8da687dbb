"""A graph as text, one node to a line."""

import dataclasses
from collections.abc import Iterable

from torch_accy.ir import ops
from torch_accy.ir.dtypes import short_name
from torch_accy.ir.elementwise import Elementwise
from torch_accy.ir.graph import Graph, Node, Type, Value


def format_type(type_: Type | None) -> str:
    if type_ is None:
        return "opaque"
    strides = "" if type_.strides is None else f"{{{_joined(type_.strides)}}}"
    return f"{short_name(type_.dtype)}[{_joined(type_.shape)}]{strides}"


def format_graph(graph: Graph) -> str:
    values = (value for node in graph.nodes for value in node.results)
    names: dict[object, str] = {value: f"%{number}" for number, value in enumerate(values)}

    def listed(items: Iterable[object]) -> str:
        return _joined(names[item] if isinstance(item, Value) else item for item in items)

    lines = [f"graph({listed(graph.inputs)}) on {graph.device}:"]
    for node in graph.nodes:
        results = _joined(f"{names[value]}: {format_type(value.type)}" for value in node.results)
        text = _expression(node, [names[operand] for operand in node.operands])
        place = node.origin.location if node.origin.file else ""
        comment = " ".join(filter(None, (place, node.origin.op)))
        lines.append(f"  {results and f'{results} = '}{text}{comment and f'  # {comment}'}")
    return "\n".join([*lines, f"  return {listed(graph.outputs)}".rstrip()])


def _joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _expression(node: Node, operands: list[str]) -> str:
    op = node.op
    if isinstance(op, Elementwise):
        return f"{op.name}({_joined(operands)})"
    if isinstance(op, ops.Constant):
        return f"constant({op.spelling})"
    if isinstance(op, ops.Input):
        return f"input({node.result.name})"
    if isinstance(op, ops.Call):
        return _call(op, operands)
    attributes = [
        f"{field.name}={getattr(op, field.name)}"
        for field in dataclasses.fields(op)
        if field.repr and getattr(op, field.name) is not field.default
    ]
    return f"{type(op).__name__.lower()}({_joined(operands + attributes)})"


def _call(op: ops.Call, operands: list[str]) -> str:
    def argument(arg: object) -> str:
        if isinstance(arg, ops.Operand):
            return operands[arg.number]
        if isinstance(arg, (list, tuple)):
            return f"[{_joined(map(argument, arg))}]"
        text = repr(arg) if isinstance(arg, str) else str(arg)
        return f"<{type(arg).__name__}>" if "\n" in text else text

    args = [*map(argument, op.args), *(f"{key}={argument(arg)}" for key, arg in op.kwargs.items())]
    effect = "" if op.effect == "none" else f"{op.effect} "
    binds = f" binds {_joined(symbol for symbol, _ in op.binds)}" if op.binds else ""
    return f"{effect}{op.kind} {op.name}({_joined(args)}){binds}"
