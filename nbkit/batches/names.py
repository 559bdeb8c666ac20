"""Finds the training images or samples that a user names."""

from __future__ import annotations

import difflib
import numbers
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

from nbkit.images.sets.names import split_page


class Names(Protocol):
    """The names of all that some data trains on, in order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> str: ...

    def find(self, given: Any) -> list[int]:
        """Return the indices of what a name or a position stands for, or raise."""


def _is_position(given: Any) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool)


class SampleNames:
    """Calls the rows of some data "sample 0", "sample 1" and so on."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> str:
        return f"sample {index}"

    def find(self, given: Any) -> list[int]:
        match = re.fullmatch(r"sample ([0-9]+)", given) if isinstance(given, str) else None
        index = int(match[1]) if match else int(given) if _is_position(given) else -1
        if not 0 <= index < self._count:
            raise ValueError(
                f"There is no sample {given!r}. Give a number from 0 to {self._count - 1}, or a "
                "name such as 'sample 0'."
            )
        return [index]


class ImageNames:
    """The names of the `used` images. A position counts among all the `given` ones.

    `which` describes the used ones in an error.
    """

    def __init__(
        self, used: Sequence[str], given: Sequence[str], which: str = " that are trained on"
    ) -> None:
        self._used, self._given, self._which = used, given, which
        self._indices = defaultdict[str, list[int]](list)
        for index, name in enumerate(used):
            for key in {name, split_page(name)[0]}:  # A stack's name stands for all its pages.
                self._indices[key].append(index)

    def __len__(self) -> int:
        return len(self._used)

    def __getitem__(self, index: int) -> str:
        return self._used[index]

    def find(self, given: Any) -> list[int]:
        name = (
            self._given[given] if _is_position(given) and 0 <= given < len(self._given) else given
        )
        if isinstance(name, str) and name in self._indices:
            return self._indices[name]
        close = [known for known in self._indices if str(name).endswith(f"/{known}")]
        close = close or difflib.get_close_matches(str(name), self._indices, n=1)
        fix = f"Did you mean {close[0]!r}?" if close else f"They have names like {self._used[0]!r}."
        raise ValueError(f"{name!r} is not among the images{self._which}. {fix}")
