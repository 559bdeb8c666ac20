"""Tells from their names which inputs and targets are partners."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

PLAIN_ENDINGS = (
    "jpg jpeg jpe jfif png apng tif tiff btf tf8 lsm stk svs webp bmp gif avif heic heif hif pbm "
    "pgm ppm pnm pfm mrc mrcs npy nii nii.gz"
)
"""Those of the formats that nbkit reads, without the ones that hold scenes, wells or datasets."""
_ENDING = r"(?i:\.nii\.gz|(?:\.ome)?\.zarr(?:\.zip)?|\.\w+)"
_NAME = re.compile(rf"(.*/)?(.*?){_ENDING}?(\[\d+\])?", re.S)
_CONTAINER = r"(?i:\.(?:h5|hdf5?|he5|ims|emd|nxs|zarr|zarr\.zip|ozx|czi|nd2|lif))"
# A folder of exported pictures is often named after the file that they came from.
_PLAIN = "|".join(map(re.escape, PLAIN_ENDINGS.split()))
_PART = re.compile(rf"(.*?{_CONTAINER})/(?!.*(?i:\.(?:{_PLAIN}))$)(.*)", re.S)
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


def split_part(name: str) -> tuple[str, str]:
    """Return the name of an image's file, and that of any scene, well or dataset in it."""
    name = split_page(name)[0]
    match = _PART.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def numbered(name: str, number: int) -> str:
    """Return a name such as "a (2).png"."""
    return re.sub(rf"{_ENDING}?$", lambda ending: f" ({number}){ending[0]}", name, count=1)


def alternatives(name: str) -> Iterator[str]:
    """Yield a name, and then "a (2).png", "a (3).png" and so on."""
    return itertools.chain([name], (numbered(name, number) for number in itertools.count(2)))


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
    Scenes and datasets count as far as they tell the images of a file apart.
    """
    sides = inputs, targets
    split = [[split_part(name) for name in side] for side in sides]
    has_parts = [any(part for _, part in side) for side in split]
    if not any(has_parts):
        return _keys(inputs, targets)
    inner = part_keys(inputs, targets)
    pages = [[split_page(name)[1] for name in side] for side in sides]
    files = [[file for file, _ in side] for side in split]
    keys: Sequence[list[str]]
    if all(has_parts):
        outer = zip(_keys(*files), inner, strict=True)
        keys = [[f"{a}/{b}" for a, b in zip(*side, strict=True)] for side in outer]
    else:  # "a.lif/Series 2" is the partner of "a/Series 2.tif".
        keys = _keys(*(list(map(_as_file, *side)) for side in zip(files, inner, strict=True)))
    left, right = (list(map(operator.add, *side)) for side in zip(keys, pages, strict=True))
    return left, right


def _as_file(file: str, part: str) -> str:
    return f"{''.join(_parts(file))}/{part}.tif" if part else file


def for_targets(inputs: Sequence[str]) -> list[str]:
    """Return for each name of a file, a scene or a dataset that of a TIFF that is its partner."""
    inner = part_keys(inputs, ["mask.tif"])[0]
    files = (_as_file(split_part(name)[0], part) for name, part in zip(inputs, inner, strict=True))
    return [f"{''.join(_parts(file))}.tif" for file in files]


def part_keys(inputs: Sequence[str], targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return what each name's part shares with its partner's, such as "t0" of "a.h5/t0/raw"."""
    split = [[split_part(name) for name in side] for side in (inputs, targets)]
    if all(len({*side}) == len({file for file, _ in side}) for side in split):
        return [""] * len(inputs), [""] * len(targets)
    steps = [[part.split("/") for _, part in side] for side in split]
    kept = []
    for own, other in steps, steps[::-1]:
        roles = set.intersection(*map(set, own)).difference(*other)
        kept.append(["/".join(step for step in each if step not in roles) for each in own])
    if not all(map(any, kept)):
        return kept[0], kept[1]
    return _keys(*([f"{part}.tif" for part in side] for side in kept))


def _keys(inputs: Sequence[str], targets: Sequence[str]) -> tuple[list[str], list[str]]:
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
    if len(stems[0]) == len(stems[1]) == 1 < len({folder for folder, _, _ in sides[0]}):
        # Only the folders tell them apart, as in "case 1/scan.nii" and "case 1/mask.nii".
        return keys(0, _Cut(len(stems[0].pop()))), keys(1, _Cut(len(stems[1].pop())))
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
