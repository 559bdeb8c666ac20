"""A run's whole family by name: the live runs, the saved ones, and what rewinds have left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from nbkit.backend import Device
from nbkit.base import checks
from nbkit.experiments.labels import natural_key
from nbkit.inference.predictor import new_predictor
from nbkit.run.control import commands, registry
from nbkit.run.control.family import MAIN
from nbkit.run.control.startup import Startup
from nbkit.run.io import branch_files
from nbkit.run.io.autosave import saved_in
from nbkit.run.io.checkpoint import AUTOSAVE, Checkpoint
from nbkit.run.recipe import Recipe
from nbkit.run.run import Run, made_from, runs, view_of
from nbkit.run.scoring.preview import Preview, Previewer
from nbkit.run.state.branches import unused_name
from nbkit.run.state.history import Log
from nbkit.run.state.record import Record

T = TypeVar("T")


class Unopened:
    """A saved fork or an abandoned branch. It has no loop, so it takes no device and no worker."""

    def __init__(self, record: Record, read: Callable[[], Record], device: Device) -> None:
        self.recipe: Recipe = record.recipe
        self.steps_done, self.history, self.edits = record.step, record.history, record.edits
        self._read, self._device = read, device

    def preview(self) -> Preview | None:
        """Return the result for the first example, if the last weights are still to be had."""
        with suppress(OSError, ValueError):
            if self.recipe.predicts and (present := self._read().present):
                model = self.recipe.model_with(present.state.get_weights(averaged=True))
                with self._device.active():
                    predictor = new_predictor(model, self._device)
                    unscored = present.state.overrides.unscored
                    return Previewer(self.recipe).start(predictor, present.step, 1, unscored)()
        return None


def by_name(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return things by name, with a number after each name that has come before."""
    result: dict[str, T] = {}
    for name, thing in pairs:
        result[unused_name(name, result)] = thing
    return result


def _version(path: Path) -> Hashable:
    return path, path.stat().st_mtime_ns


@functools.lru_cache(256)
def _given_name(path: Path, version: Hashable) -> str | None:
    try:
        return Checkpoint.read(path).document["name"]
    except (OSError, ValueError):  # Opening it says what is wrong.
        return None


class Relatives:
    """Finds the family from any member, and keeps alive that one and those that it makes."""

    def __init__(self, run: Run) -> None:
        self.first, self._view, self._held = run, view_of(run), [run]
        self._unopened: dict[Hashable, list[tuple[str, Unopened]]] = {}

    def hold(self, run: Run) -> Run:
        self._held = list(dict.fromkeys([*self._held, run]))
        return run

    def forget(self, run: Run) -> None:
        self._held = [member for member in self._held if member is not run]

    def live(self) -> list[Run]:
        family = self._view.family
        listed = (run for run in runs() if view_of(run).family.is_related_to(family))
        return list(dict.fromkeys([*self._held, *listed]))

    def steerable(self) -> dict[str, Run | Path]:
        """Return the live runs and the directories of the saved ones, in an order that lasts."""
        live = self.live()
        members: list[tuple[str, str | None, Run | Path]]
        members = [(view_of(run).label, run.name, run) for run in live]
        opened = {run.directory for run in live}
        for directory, label in self._view.family.directories().items():
            if directory not in opened and (path := directory / AUTOSAVE).exists():
                members.append((label, _given_name(path, _version(path)), directory))
        members.sort(
            key=lambda member: (member[0] != MAIN, natural_key(member[0].replace(",", "")))
        )
        return by_name((name or label, member) for label, name, member in members)

    def compared(self) -> dict[str, Run | Unopened]:
        """Return every member: those that can be steered, and then the branches that they left."""
        earlier, known = self._unopened, dict[Hashable, list[tuple[str, Unopened]]]()

        def cached(
            key: Hashable, read: Callable[[], Iterable[tuple[str, Unopened]]]
        ) -> list[tuple[str, Unopened]]:
            known[key] = earlier[key] if key in earlier else list(read())
            return known[key]

        members: list[tuple[str, Run | Unopened]] = []
        abandoned: list[tuple[str, Unopened]] = []
        for name, member in self.steerable().items():
            if isinstance(member, Path):
                key = name, _version(member / AUTOSAVE)
                itself, *left = cached(key, functools.partial(self._saved, name, member))
                members.append(itself)
                abandoned += left
                continue
            members.append((name, member))
            for index in range(len(view_of(member).status.abandoned)):
                abandoned += cached((member, index), functools.partial(_left_by, member, index))
        self._unopened = known
        # A branch that has been opened as a run is among the live ones.
        labels = {view_of(run).label for run in self.live()}
        return by_name([*members, *(pair for pair in abandoned if pair[0] not in labels)])

    def _saved(self, name: str, directory: Path) -> Iterator[tuple[str, Unopened]]:
        """Yield the run in a directory, and then its abandoned branches."""
        recipe, device = self._view.recipe, self._view.device

        def unopened(record: Record, path: Path) -> Unopened:
            return Unopened(
                record, lambda: branch_files.record_in(Checkpoint.read(path), recipe), device
            )

        try:
            with checks.collected_warnings():
                record = saved_in(directory, recipe)
                branches = branch_files.abandoned_by(Checkpoint.read(directory), recipe)
        except (OSError, TypeError, ValueError):
            record = None
        if record is None:
            blank = Record(recipe, 0, (), Log.blank([], ()), (), None, None, 0, ())
            yield f"{name}: cannot be opened", Unopened(blank, lambda: blank, device)
            return
        yield name, unopened(record, directory)
        paths = branch_files.abandoned_files(directory)
        yield from ((each, unopened(left, paths[each])) for each, left in branches)

    def fork(self, run: Run, step: int | None, keep_labels: bool) -> Run:
        """Fork a member. The fork is saved among the others, if the family has a directory."""
        view = view_of(run)
        startup = Startup.fork(view, step, keep_labels, None, None)
        if (main := view.family.main_directory) is not None:
            directory = main / branch_files.FORKS / startup.label
            startup = startup._replace(spec=startup.spec.changed(directory=directory))
        return self._made(startup)

    def open(self, directory: Path) -> Run:
        """Return a saved member, halted, and saving itself in its directory again."""
        label, path = self._view.family.directories()[directory], directory / AUTOSAVE
        run = self._made(Startup.related_to(self._view, label, directory=directory))
        run.name = _given_name(path, _version(path))
        return run

    def _made(self, startup: Startup) -> Run:
        """Return a new member, which running the first one's cell again replaces too."""
        registry.add_beside(view_of(run := made_from(startup)), self._view)
        return self.hold(run)


def _left_by(run: Run, index: int) -> list[tuple[str, Unopened]]:
    view = view_of(run)
    name, record = view.call(commands.GetBranch(index))
    return [(name, Unopened(record, lambda: view.branch(index).record, view.device))]
