"""The panel that compares runs."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbkit.base import checks, files
from nbkit.experiments import comparison
from nbkit.experiments.comparison import RunAtStep
from nbkit.experiments.labels import cell, short_names
from nbkit.experiments.relatives import Unopened, by_name
from nbkit.experiments.saved_runs import Experiment, experiments
from nbkit.panels.view import Panel, version_of
from nbkit.panels.widgets.slices import SliceControls
from nbkit.plots import logged
from nbkit.plots.compare import CompareData, CompareDrawing, ComparedRun, needed_height
from nbkit.plots.reconstruction import ReconstructionData
from nbkit.plots.rendering.curves import Curve
from nbkit.plots.rendering.pictures import channels_caption
from nbkit.plots.rendering.section import Section
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.io import settings
from nbkit.run.io.checkpoint import AUTOSAVE
from nbkit.run.io.settings import RunSettings
from nbkit.run.reporting import figures
from nbkit.run.reporting.series import horizon
from nbkit.run.state.history import images_in

Source = Run | Experiment
Member = Source | Unopened
Shown = ReconstructionData | np.ndarray | None
"""What stands for a run: a result, or a logged image."""

MOST_PICTURES = 11
"""Further runs have only their curves."""
MOST_TILES = 16
"""Of a logged batch."""


def _shared_label(labels: Sequence[str]) -> str:
    """Return what the labels of several seeds have in common, such as "wide" of "wide-seed-1"."""
    split = [re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?(?:e-\d+)?|.", label) for label in labels]
    same = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*split, strict=False))
    common = "".join(parts[0] for parts in same)
    return re.sub(r"[\W_]*((?<![^\W\d_])(seed|s))?[\W_]*$", "", common) or "mean"


class ComparePanel(Panel):
    _drawing = CompareDrawing
    _alt_text = "The loss curves and reconstructions of several runs"

    def __init__(
        self,
        runs: Callable[[], Mapping[str, Member]],
        height: int,
        metric: str | None = None,
        average_seeds: bool = False,
        described: Mapping[Any, RunSettings | None] | None = None,
    ) -> None:
        super().__init__(None, height)
        self._sources, self._least_height = runs, height
        self._metric, self._average_seeds, self._described = metric, average_seeds, described or {}
        self._drawn_runs: list[Run] = []
        self._previews: dict[Member, tuple[Hashable, ReconstructionData | None]] = {}
        self.slices = SliceControls(self._request_redraw)
        self._open(self.surface, self.slices)

    def _shows(self, run: Run) -> bool:
        return run in self._drawn_runs

    def _is_training(self) -> bool:
        return any(run.state == "running" for run in self._drawn_runs)

    def _branches(self) -> Hashable:
        return tuple(view_of(run).status.branch for run in self._drawn_runs)

    def _is_due(self) -> bool:
        waiting = any(view_of(run).driver.busy for run in self._drawn_runs)
        return not waiting and super()._is_due()

    def _version(self) -> Hashable:
        return super()._version(), tuple(map(version_of, self._drawn_runs))

    def _member(self, label: str, source: Member) -> RunAtStep:
        known = self._described.get(source)
        if not isinstance(source, Run):
            return RunAtStep(label, source, known, source.steps_done, source.history, source.edits)
        status, history = view_of(source).snapshot()
        return RunAtStep(label, source, known, status.steps_done, history, status.edits)

    def _preview(self, source: Member, keep: bool) -> tuple[Hashable, ReconstructionData | None]:
        """Return a run's version and its result, which is predicted again only after a change.

        With `keep`, any earlier result will do.
        """
        version = version_of(source) if isinstance(source, Run) else None
        if (known := self._previews.get(source)) is not None and (keep or known[0] == version):
            return known
        if isinstance(source, Experiment):
            saved = comparison.saved_preview(source)
            return version, saved and figures.reconstructions(*saved, source.history)
        if isinstance(source, Unopened):
            last = source.preview()
            return version, last and figures.reconstructions(last, source.recipe, source.history)
        if not view_of(source).recipe.predicts:
            return version, None
        preview = view_of(source).call(commands.GetPreview(1))
        self._rest_after(preview.seconds)
        return version, figures.reconstructions(preview, view_of(source).recipe, source.history)

    def _data(self) -> CompareData:
        sources = self._sources()
        self._drawn_runs = [run for run in sources.values() if isinstance(run, Run)]
        members = [self._member(label, source) for label, source in sources.items()]
        groups = comparison.by_seed(members) if self._average_seeds else [[m] for m in members]
        key = self._metric or comparison.fair_key(members)
        # A checkpoint does not always say how long an epoch is.
        in_epochs = not any(isinstance(member.source, Experiment) for member in members)
        pictured = (group[0].source for group in groups[:MOST_PICTURES])
        is_resting = self._is_resting()
        self._previews = {source: self._preview(source, is_resting) for source in pictured}
        previews = [self._previews.get(group[0].source, (None, None))[1] for group in groups]
        shown = [_shown(*pair) for pair in zip(groups[:MOST_PICTURES], previews, strict=False)]
        section = self._offer_slices(shown)
        compared = tuple(
            _with_picture(_compared(label, group, key, in_epochs), what, section)
            for label, group, what in itertools.zip_longest(_labels(groups), groups, shown)
        )
        ends = (_end(member, in_epochs) for member in members)
        channels = dict.fromkeys(channels_caption(each.scales(0)[1]) for each in previews if each)
        data = CompareData(
            compared,
            _shared_target([preview for preview in previews if preview], section),
            key,
            " · ".join(filter(None, [comparison.caveat(members, key), *channels])),
            "epoch" if in_epochs else "step",
            max(ends),
        )
        height = needed_height(data, self.surface.viewport.width, self._least_height)
        self.surface.viewport = self.surface.viewport._replace(height=height)
        return data

    def _offer_slices(self, shown: Sequence[Shown]) -> Section:
        """Offer the planes of the first volume, and return the chosen one."""
        for each in shown:
            if isinstance(each, ReconstructionData) and each.inputs.ndim == 5:
                return self.slices.offer(each.inputs.shape[1:], each.display.section)
            if isinstance(each, np.ndarray) and each.ndim == 5:
                return self.slices.offer(each.shape[1:])
        return self.slices.offer(())

    def _release(self) -> None:
        super()._release()
        self._sources, self._drawn_runs, self._described, self._previews = dict, [], {}, {}


def _labels(groups: Sequence[Sequence[RunAtStep]]) -> list[str]:
    names = [[member.label for member in group] for group in groups]
    labels = [_shared_label(each) if each[1:] else each[0] for each in names]
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else ", ".join(each)
        for label, each in zip(labels, names, strict=True)
    ]


def _unit(source: Member, in_epochs: bool) -> int:
    """Return the steps in one unit of the time axis."""
    if not in_epochs or isinstance(source, Experiment):
        return 1
    return (view_of(source) if isinstance(source, Run) else source).recipe.steps_per_epoch


def _end(member: RunAtStep, in_epochs: bool) -> float:
    """Return how far a run needs the time axis to go."""
    if isinstance(member.source, Run):
        status = view_of(member.source).status
        return horizon(status) * (1 if in_epochs else status.steps_per_epoch)
    return max(member.steps_done, 1) / _unit(member.source, in_epochs)


def _compared(label: str, group: Sequence[RunAtStep], key: str, in_epochs: bool) -> ComparedRun:
    unit = _unit(group[0].source, in_epochs)
    spread = comparison.spread([member.history for member in group], key)
    mean, *rest = (Curve(steps / unit, values) for steps, values in (spread.mean, *spread.rest))
    return ComparedRun(label, mean, (spread.low, spread.high), tuple(rest), [m.seed for m in group])


def _shown(group: Sequence[RunAtStep], result: ReconstructionData | None) -> Shown:
    """Return a run's result, or without one the latest of its first series of logged images."""
    if result is not None or not (images := images_in(group[0].history)):
        return result
    return next(image.pixels for image in reversed(images) if image.name == images[0].name)


def _with_picture(run: ComparedRun, shown: Shown, section: Section) -> ComparedRun:
    if shown is None:
        return run
    if isinstance(shown, np.ndarray):
        few, scale = logged.as_batch(shown)[:MOST_TILES], logged.scale_of(shown).at(section)
        return run._replace(output=logged.picture_of(few, scale, aspect=1))
    first, second = shown.at(section).scales(0)
    if shown.tallies and shown.targets is not None:
        picture = second.error(shown.outputs[0], shown.targets[0], first.rgb(shown.inputs[0]))
        run = run._replace(tally=shown.tallies[0])
    else:
        picture = second.rgb(shown.outputs[0])
    return run._replace(output=picture, psnr=shown.psnr[0], unit=shown.unit)


def _shared_target(shown: Sequence[ReconstructionData], section: Section) -> np.ndarray | None:
    """Return the picture of the target, if every result is of the same one."""
    if not shown or (targets := shown[0].targets) is None:
        return None
    first, second = shown[0].at(section).scales(0)
    same = np.s_[..., :1] if second.objects else ...  # What became of the objects differs.
    others = (each.targets for each in shown[1:])
    if not all(o is not None and np.array_equal(o[same], targets[same], True) for o in others):
        return None
    if second.objects:
        return second.over(first.rgb(shown[0].inputs[0]), targets[0])
    return second.rgb(targets[0])


def _source(given: Any) -> Source:
    if isinstance(given, Run | Experiment):
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"compare takes runs, saved runs and their paths, but got {given!r}.")
    return Experiment(files.as_path("compare: path", given))


def _listed(runs: Any) -> Iterator[Source]:
    """Yield each run. A folder stands for all under it, unless it is a run's and one of a list."""
    is_alone = isinstance(runs, str | os.PathLike)
    for given in [runs] if is_alone else runs:
        path = files.as_path("path", given) if isinstance(given, str | os.PathLike) else None
        if path is not None and path.is_dir() and (is_alone or not (path / AUTOSAVE).exists()):
            if not (found := experiments(path)):
                raise ValueError(f"No run that can be read is saved under {path}.")
            yield from found
        else:
            yield _source(given)


def _by_difference(
    sources: Sequence[Source], described: Mapping[Source, RunSettings | None]
) -> dict[str, Source]:
    """Return runs by label. Those without a name are called as they differ, if that is short."""
    labels = {s: s.name or view_of(s).label if isinstance(s, Run) else s.name for s in sources}
    unnamed = [source for source in labels if not source.name]
    # A pass over all of them comes last, so that it wins.
    for alike in *settings.grouped(labels, labels.__getitem__), unnamed:
        known = [each for source in alike if (each := described.get(source))]
        names = sorted(settings.differing(known), key="seed".__eq__)
        if len(known) == len(alike) and names and len(set(names) - {"seed"}) <= 2:
            texts = [_written(each, names) for each in known]
            # Forks have their run's settings, and are better told apart by their labels.
            if len(set(texts)) == len(texts) or alike is not unnamed:
                labels.update(zip(alike, texts, strict=True))
    return by_name((labels[source], source) for source in sources)


def _written(run: RunSettings, names: Sequence[str]) -> str:
    values = map(cell, map(run.flat().get, names))
    return ", ".join(map("=".join, zip(short_names(names), values, strict=True)))


def _check_metric(metric: Any, sources: Sequence[Source]) -> None:
    known = [key for source in sources for key in source.history]
    views = [view_of(source) for source in sources if isinstance(source, Run)]
    known += [key for view in views for key in view.recipe.validation_keys()]
    if not (isinstance(metric, str) and any(view.spec.callbacks for view in views)):
        checks.choice("metric", metric, dict.fromkeys(known))  # Callbacks may yet log anything.


def compare(
    runs: Iterable[Source | files.PathLike]
    | Mapping[str, Source | files.PathLike]
    | files.PathLike,
    *,
    metric: str | None = None,
    average_seeds: bool = True,
    height: int = 300,
) -> ComparePanel:
    """Return a live panel of several runs' curves and reconstructions.

    Args:
        runs: A list of runs or of their checkpoints' paths, a dict of those by label, a table
            from `experiments`, or a folder.
        metric: The history's key to draw. By default the held-out loss, or the held-out score if
            the runs' losses are defined differently, or else the training loss.
        average_seeds: Draw runs that differ only in seed as their mean, in a band from the lowest
            to the highest.
        height: The drawing's height in pixels. It grows if the pictures would be too small.

    Example:
        >>> run.save("runs/all.nbkit")
        >>> nk.compare({"all": "runs/all.nbkit", "half": run.fork(10)}, metric="validation/psnr")
        <ComparePanel>
    """
    if isinstance(runs, Run) or not isinstance(runs, Iterable | os.PathLike):
        raise TypeError(f"compare takes a list or a dict of runs, or a folder, but got {runs!r}.")
    average_seeds = checks.flag("average_seeds", average_seeds)
    height = checks.integer("height", height, at_least=1)
    sources = list(map(_source, runs.values()) if isinstance(runs, Mapping) else _listed(runs))
    if not sources:
        raise ValueError("compare needs at least one run.")
    if metric is not None:
        _check_metric(metric, sources)
    # Forks share their recipe, and describing one reads all of its images.
    recipes = {id(view_of(s).recipe if isinstance(s, Run) else s) for s in sources}
    described = {source: comparison.described(source) for source in sources if len(recipes) > 1}
    if isinstance(runs, Mapping):
        chosen = by_name(zip(map(str, runs), sources, strict=True))
    else:
        chosen = _by_difference(sources, described)
    return ComparePanel(lambda: chosen, height, metric, average_seeds, described)
