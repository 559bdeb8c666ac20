"""The panel that compares runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping

from nbkit.panels.view import Panel, check_run, version_of
from nbkit.plots.compare import CompareData, CompareDrawing, ComparedRun
from nbkit.run import Run, view_of
from nbkit.run.analysis import figures
from nbkit.run.analysis.series import BinnedSeries, horizon
from nbkit.run.control import commands


def labelled(runs: Iterable[Run]) -> dict[str, Run]:
    seen: Counter[str] = Counter()
    result = {}
    for run in runs:
        label = run.name or view_of(run).label
        seen[label] += 1
        result[label if seen[label] == 1 else f"{label} ({seen[label]})"] = run
    return result


class ComparePanel(Panel):
    _drawing = CompareDrawing
    _alt_text = "The loss curves and reconstructions of several runs"

    def __init__(self, runs: Callable[[], Mapping[str, Run]], height: int) -> None:
        super().__init__(None, height)
        self._runs = runs
        self._drawn_runs: Mapping[str, Run] = {}
        self._series: dict[tuple[int, str], BinnedSeries] = {}
        self._open(self.surface)

    def _shows(self, run: Run) -> bool:
        return run in self._drawn_runs.values()

    def _is_training(self) -> bool:
        return any(run.state == "running" for run in self._drawn_runs.values())

    def _is_due(self) -> bool:
        waiting = any(view_of(run).driver.busy for run in self._drawn_runs.values())
        return not waiting and super()._is_due()

    def _version(self) -> Hashable:
        return super()._version(), tuple(map(version_of, self._drawn_runs.values()))

    def _data(self) -> CompareData:
        self._drawn_runs = runs = self._runs()
        moments = [view_of(run).snapshot() for run in runs.values()]
        held_out = all("validation/loss" in history for _, history in moments)
        key = "validation/loss" if held_out else "loss"
        slots = [(id(run), key) for run in runs.values()]
        self._series = {slot: self._series.get(slot) or BinnedSeries(key) for slot in slots}
        compared = []
        for (label, run), slot, (status, history) in zip(runs.items(), slots, moments, strict=True):
            preview = view_of(run).call(commands.Preview(1))
            curve = self._series[slot].curve(history, status)
            picture = figures.result(preview, figures.display_of(view_of(run).recipe))
            compared.append(ComparedRun(label, curve, picture, preview.score(0), preview.unit))
        return CompareData(tuple(compared), held_out, max(horizon(s) for s, _ in moments))

    def _release(self) -> None:
        super()._release()
        self._runs, self._drawn_runs = dict, {}


def compare(runs: Iterable[Run] | Mapping[str, Run], *, height: int = 300) -> ComparePanel:
    """Return a live panel of several runs' loss curves and reconstructions.

    Args:
        runs: A list of runs, or a dict of them by label.
        height: The drawing's height in pixels.

    Example:
        >>> nk.compare({"all": run, "half": run.fork(10)})
        <ComparePanel>
    """
    if isinstance(runs, Run) or not isinstance(runs, Iterable):
        raise TypeError(f"compare takes a list or a dict of runs, but got {runs!r}.")
    if isinstance(runs, Mapping):
        chosen = {str(label): check_run("compare", run) for label, run in runs.items()}
    else:
        chosen = labelled(check_run("compare", run) for run in runs)
    if not chosen:
        raise ValueError("compare needs at least one run.")
    return ComparePanel(lambda: chosen, height)
