"""The reasons for which files are left out of a set, and the one warning about them."""

from __future__ import annotations

from collections.abc import Mapping

from nbkit.base import checks, files

A_RESULT = "restore wrote it: to use such results, give their own folder"
"""The reason in `skipped` that is no fault, and so gives no warning."""


def describe(error: BaseException) -> str:
    """Why a file could not be read, without the path or address that libraries put in."""
    if isinstance(error, OSError) and error.strerror and not files.is_disk_full(error):
        return error.strerror.lower()
    return files.reason(error)


def faults(skipped: Mapping[str, str]) -> dict[str, str]:
    """Return the files that were left out although they might have been meant as inputs."""
    return {name: reason for name, reason in skipped.items() if reason != A_RESULT}


def list_skipped(skipped: Mapping[str, str], most: int = 5) -> str:
    shown = [f"{name} ({reason})" for name, reason in list(skipped.items())[:most]]
    return "; ".join(shown) + (f"; and {len(skipped) - most} more" if len(skipped) > most else "")


def leave_out(skipped: Mapping[str, str], strict: bool) -> None:
    """The one warning for files that are left out, or with `strict` the error."""
    skipped = faults(skipped)
    if skipped and strict:
        raise ValueError(
            f"Cannot use {list_skipped(skipped)}. Remove them, or leave out strict=True."
        )
    if skipped:
        count = f"{len(skipped)} image{'s' * (len(skipped) != 1)}"
        checks.warn(f"Left out {count}: {list_skipped(skipped)}. `.skipped` lists them all.")
