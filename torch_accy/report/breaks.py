"""Graph breaks, read from Dynamo's log: nothing else tells of a frame that it gives up whole."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch_accy.errors import Origin
from torch_accy.torch_private import GRAPH_BREAK_LOG

# The cause is the line before the explanation, or else the first.
_BREAK = re.compile(r"code at (.*):(\d+)\nGraph Break Reason: (?:(?:.*\n)*?(?=.*\n +Expl))?(.*)")


@contextmanager
def graph_breaks() -> Iterator[dict[Origin, str]]:
    """Collects the cause of the break at each line. `TORCH_LOGS` shows what it would have."""
    log, breaks = logging.getLogger(GRAPH_BREAK_LOG), dict[Origin, str]()
    level, shown = log.level, log.getEffectiveLevel()

    def note(record: logging.LogRecord) -> bool:
        if found := _BREAK.search(record.getMessage()):
            breaks.setdefault(Origin(found[1], int(found[2])), found[3])
        return record.levelno >= shown

    log.addFilter(note)
    log.setLevel(logging.DEBUG)
    try:
        yield breaks
    finally:
        log.setLevel(level)
        log.removeFilter(note)
