"""A report as a table. Steps that repeat, as layers do, share a row."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch_accy.report.model import GraphReport, StepReport

_HEADINGS = tuple("times,kind,name,location,MB each,requested,blocks,threads,registers".split(","))
_JUSTIFY = (str.rjust, str.ljust, str.ljust, str.ljust, *[str.rjust] * 5)
_REASONS_SHOWN = 2


def megabytes(count: int) -> str:
    return f"{count / 1e6:.{1 if count >= 1e6 else 3}f}"


def format_graphs(graphs: Sequence[GraphReport]) -> Iterator[str]:
    for graph, runs in Counter(graphs).items():
        repeats = f", run {runs} times" if runs > 1 else ""
        yield ""
        yield f"{graph.role}: launches {len(graph.steps)}, {megabytes(graph.bytes)} MB{repeats}"
        yield from _table(graph.steps) if graph.steps else ()


def _table(steps: Sequence[StepReport]) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[StepReport]] = {}
    for step in steps:
        alike.setdefault(_cells(step), []).append(step)
    rows = [_HEADINGS, *((str(len(same)), *cells) for cells, same in alike.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, same in zip(rows, [[], *alike.values()], strict=True):
        cells = (fit(cell, width) for fit, cell, width in zip(_JUSTIFY, row, widths, strict=True))
        yield f"  {'  '.join(cells)}".rstrip()
        yield from (f"{'':{widths[0] + 6}}{printable(note)}" for note in _notes(same))


def _cells(step: StepReport) -> tuple[str, ...]:
    registers, spilled = step.resources
    threads = str(step.kernel.threads) if step.kernel else ""
    used = f"{registers}, spills {spilled} B" if spilled else str(registers or "")
    named = map(printable, (step.kind, step.name, step.location))
    requested = "" if step.requested_bytes is None else megabytes(step.requested_bytes)
    return *named, megabytes(step.bytes), requested, str(step.blocks or ""), threads, used


def _notes(steps: Sequence[StepReport]) -> Iterator[str]:
    yield from dict.fromkeys(f"left to ATen: {step.reason}" for step in steps if step.reason)
    yield from dict.fromkeys(f"low occupancy: {why}" for s in steps for why in s.low_occupancy)
    others: dict[str, dict[str, None]] = {}
    for name, reason in (pair for step in steps for pair in step.apart):
        others.setdefault(reason, {})[name] = None
    for reason, names in list(others.items())[:_REASONS_SHOWN]:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield f"apart from {next(iter(names))}{more}: {reason}"


def printable(text: str) -> str:
    """A name that the user chose cannot break a line or command a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
