"""The `nbkit` command."""

from __future__ import annotations

import argparse
import functools
import sys
import warnings
from collections.abc import Sequence

import nbkit
from nbkit.cli import dashboard, doctor, export, lab, restore, train
from nbkit.cli.flags import flags_of, with_flags


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("nbkit", description=nbkit.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"nbkit {nbkit.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in lab, train, restore, export, dashboard, doctor:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        reword = functools.partial(with_flags, flags=flags_of(command))
        command.set_defaults(command=module.main, reword=reword)
    given = list(sys.argv[1:] if arguments is None else arguments)
    ours = given.index("--") if "--" in given and given[0] == "lab" else len(given)
    options = parser.parse_args(given[:ours])
    options.passed_on = given[ours + 1 :]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: print(
                options.reword(message), file=sys.stderr
            )
            return options.command(options)
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError) as error:
        print(f"nbkit: {options.reword(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
