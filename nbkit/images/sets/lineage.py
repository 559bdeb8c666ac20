"""How a set of images was made, as JSON, so that a script can make it the same way."""

from __future__ import annotations

from typing import Any

Lineage = list[Any]
"""What was done, and its arguments. Those that are sets are lineages themselves."""


def derived(what: str, sets: list[Lineage | None], *arguments: Any) -> Lineage | None:
    return None if None in sets else [what, *sets, *arguments]


def as_code(lineage: Lineage) -> str:
    match lineage:
        case ["samples", mode]:
            return f"nk.sample_images({'' if mode == 'RGB' else repr(mode)})"
        case ["files", source, dict(options)] if all(name.isidentifier() for name in options):
            written = [repr(source), *(f"{name}={value!r}" for name, value in options.items())]
            return f"nk.get_images({', '.join(written)})"
        case ["split", whole, fraction, seed, part]:
            return (
                f"{as_code(whole)}.split({fraction!r}{f', seed={seed!r}' * bool(seed)})[{part!r}]"
            )
        case ["slice", whole, *bounds]:
            limits = ":".join("" if bound is None else repr(bound) for bound in bounds)
            return f"{as_code(whole)}[{limits.removesuffix(':')}]"
        case ["take", whole, list(positions)]:
            return f"{as_code(whole)}[{positions!r}]"
        case ["region", whole, rows, columns]:
            return f"{as_code(whole)}.region({rows and tuple(rows)}, {columns and tuple(columns)})"
        case ["unlabelled", pairs, list(positions)]:
            return f"{as_code(pairs)}.with_unlabelled({positions!r})"
        case ["pairs", inputs, targets]:
            return f"nk.get_pairs({as_code(inputs)}, {as_code(targets)})"
        case ["pairs", inputs, targets, dict(keys)]:
            return f"nk.get_pairs({as_code(inputs)}, {as_code(targets)}, key={keys!r}.get)"
        case ["targets", inputs, targets]:
            return f"{as_code(inputs)}.with_targets({as_code(targets)})"
    raise ValueError(f"Images cannot be made by {lineage!r}.")
