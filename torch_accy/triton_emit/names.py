"""Makes identifiers out of any text, so that nothing a user has named is ever run as code."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Iterable

_LONGEST = 48


class Namespace:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*keyword.kwlist, *vars(builtins), *reserved}
        self._uses: Counter[str] = Counter()

    def fresh(self, text: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", text)[:_LONGEST].strip("_")
        name = stem = stem if stem[:1].isalpha() else f"x{stem}"
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


def comment(text: str) -> str:
    return f"# {ascii(text)[1:-1]}"
