"""Tells from their names which inputs and targets are partners."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_NAME = re.compile(r"(.*/)?(.*?)(?:\.\w+)?(\[\d+\])?", re.S)
_CONTAINER = r"(?i:(?:\.ome)?\.(?:h5|hdf5?|he5|ims|emd|nxs|mat|zarr|zarr\.zip|ozx|czi|nd2|lif))"
_UNNAMED = re.compile(r"image \d+( \(\d+\))?(\[\d+\])?")


class _Cut(NamedTuple):
    """How many characters to drop from the start and the end of every stem on one side."""

    start: int = 0
    end: int = 0
    inside_word: bool = False


def is_container(name: str) -> bool:
    """Return whether a name or a pattern has the ending of a file that may have named parts."""
    return bool(re.search(rf"{_CONTAINER}[*?]*$", name))


def split_page(name: str) -> tuple[str, str]:
    """Return the file's name, and the page such as "[3]" if the image is part of a stack."""
    page = re.search(r"\[\d+\]$", name)
    return (name[: page.start()], page[0]) if page else (name, "")


def numbered(name: str, number: int) -> str:
    """Return a name such as "a (2).png"."""
    return re.sub(r"(\.\w+)?$", lambda ending: f" ({number}){ending[0]}", name, count=1)


def _parts(name: str) -> tuple[str, ...]:
    """Return a name's folder, its stem and its page."""
    match = _NAME.fullmatch(name)
    assert match is not None
    return match.groups("")


def _cuts(stems: Sequence[str]) -> Iterator[_Cut]:
    """Yield each prefix and suffix that all stems share and that does not split a number."""
    yield _Cut()
    for backwards in False, True:
        texts = [stem[::-1] for stem in stems] if backwards else stems
        for length in range(1, min(map(len, texts), default=0)):
            if len({text[:length] for text in texts}) > 1:
                break
            joints = {text[length - 1 : length + 1] for text in texts}
            if not any(joint.isdigit() for joint in joints):
                inside_word = any(joint.isalpha() for joint in joints)
                yield _Cut(0, length, inside_word) if backwards else _Cut(length, 0, inside_word)


def shared_keys(inputs: Sequence[str], targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a key for each name, such that as many inputs and targets as possible share theirs.

    A key is the name without its extension, less one prefix or suffix that its whole side has.
    """
    sides = [[_parts(name) for name in names] for names in (inputs, targets)]

    def keys(side: int, cut: _Cut) -> list[str]:
        return [
            f"{f}{stem[cut.start : len(stem) - cut.end]}{page}" for f, stem, page in sides[side]
        ]

    plain = keys(0, _Cut()), keys(1, _Cut())
    stems = [{stem for _, stem, _ in side} for side in sides]
    # With one file a side, any number would pass for a constant suffix.
    renumbered = len({re.sub(r"\d+", "0", stem) for stem in stems[0] | stems[1]}) == 1
    if set(plain[0]) == set(plain[1]) or (renumbered and len(stems[0]) == len(stems[1]) == 1):
        return plain
    left, right = (
        {cut: set(keys(side, cut)) for cut in _cuts([stem for _, stem, _ in sides[side]])}
        for side in (0, 1)
    )
    # Cutting into words on both sides would match "cat" with "hat".
    candidates = [
        (a, b)
        for a, b in itertools.product(left, right)
        if _Cut() in (a, b) or not (a.inside_word or b.inside_word)
    ]
    a, b = max(candidates, key=lambda c: (len(left[c[0]] & right[c[1]]), -sum(c[0] + c[1])))
    return keys(0, a), keys(1, b)


def first_mismatch(inputs: Sequence[str], targets: Sequence[str]) -> tuple[str, str] | None:
    """Return the first pair, by position, whose names are not partners. Arrays have no names."""
    if any(all(map(_UNNAMED.fullmatch, names)) for names in (inputs, targets)):
        return None
    if all(len({split_page(name)[0] for name in names}) == 1 for names in (inputs, targets)):
        return None  # One file on each side can be paired in no other way.
    keys = zip(*shared_keys(inputs, targets), strict=True)
    return next(((inputs[i], targets[i]) for i, (a, b) in enumerate(keys) if a != b), None)
