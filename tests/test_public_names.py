"""What a program may rely on. To record additions: python -m tests.test_public_names"""

import inspect
from pathlib import Path

import ipywidgets

import nbkit as nk
from nbkit.cluster.handles import RemoteModel, RemoteResult
from nbkit.run import History
from nbkit.run.callbacks import Moment
from nbkit.sweeps import Sweep, Trial

RECORD = Path(__file__).parent / "files/public-names.txt"
GIVEN = [History, Moment, RemoteModel, RemoteResult, Sweep, Trial]
"""Users get these, but never make one."""
NOT_MADE = [*GIVEN, nk.Cluster, nk.ImageSet, nk.WorkerSession]


def described(name, function):
    """A line for each parameter, so that adding one changes no line."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name not in ("self", "unknown"):
            where = "by name" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"at {place}"
            yield f"{name}({p.name}{'' if p.default is p.empty else f'={p.default!r}'}) {where}"


def public_names():
    for thing in [*(getattr(nk, name) for name in nk.__all__), *GIVEN]:
        name = thing.__name__
        yield from (
            [name]
            if thing in NOT_MADE
            else described(name, thing.__init__ if is_panel(thing) else thing)
        )
        for base in thing.__mro__ if inspect.isclass(thing) else ():
            inherited = base is not thing and base.__name__ in nk.__all__
            if inherited or not base.__module__.startswith("nbkit"):
                break
            for key, member in vars(base).items():
                if not key.startswith("_") and inspect.isfunction(member):
                    yield from described(f"{name}.{key}", member)
                elif not key.startswith("_") and isinstance(member, classmethod | staticmethod):
                    yield from described(f"{name}.{key}", getattr(thing, key))
                elif not key.startswith("_") and isinstance(member, property):
                    yield f"{name}.{key}"


def is_panel(thing):
    return inspect.isclass(thing) and issubclass(thing, ipywidgets.Widget)


def test_no_public_name_has_gone_or_crept_in():
    recorded, now = set(RECORD.read_text().splitlines()), set(public_names())
    assert sorted(recorded - now) == [], "Programs that use these would break."
    assert sorted(now - recorded) == [], "Record these, or give them an underscore."


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(set(public_names()))))
