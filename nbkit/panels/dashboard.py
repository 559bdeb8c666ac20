"""All the panels together."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import ipywidgets as widgets
from matplotlib.figure import Figure

from nbkit.experiments.relatives import Relatives, Unopened
from nbkit.panels.inspecting.compare import MOST_PICTURES, ComparePanel
from nbkit.panels.inspecting.confusion import ConfusionPanel
from nbkit.panels.inspecting.latent import LatentPanel
from nbkit.panels.inspecting.layers import LayerPanel
from nbkit.panels.inspecting.logged import ImagesPanel
from nbkit.panels.inspecting.loss import LossPanel
from nbkit.panels.inspecting.reconstruction import ReconstructionPanel
from nbkit.panels.inspecting.samples import SamplesPanel
from nbkit.panels.steering.annotate import Annotate
from nbkit.panels.steering.loader import LoaderPanel
from nbkit.panels.steering.schedule import SchedulePanel
from nbkit.panels.steering.timeline import TimelinePanel
from nbkit.panels.steering.toolbar import Toolbar
from nbkit.panels.view import Panel, View, check_run
from nbkit.panels.widgets.reveal import Reveal
from nbkit.plots.rendering.drawing import figure_box, still
from nbkit.plots.rendering.sheet import Box
from nbkit.run import Run, view_of
from nbkit.run.state.history import images_in

COLUMN = 465
"""A guess at a column's width, until the browser says."""
RESULTS_HEIGHT, TAB_HEIGHT = 276, 208
TABS = "Images", "Loader", "Samples", "Layers", "Latent", "Paint", "Branches"


class Dashboard(View):
    """All of a run's panels in one widget, under buttons that steer it and its timeline.

    The attribute `run` is the run being steered, which a fork or a choice in the menu changes.
    What does not apply is absent: `reconstructions` is None for a model that predicts nothing,
    and for a run without masks, whose first tab is the one to paint in.

    Args:
        run: The run to show.

    Example:
        >>> nk.Dashboard(run)
        <Dashboard>
    """

    def __init__(self, run: Run) -> None:
        super().__init__(check_run("Dashboard", run))
        self.layout.max_width = "1300px"
        self._relatives, self._choices = Relatives(run), dict[str, Run | Path]()
        self._views: list[View] = []
        self.tabs = widgets.ToggleButtons(options=self._tabs_that_apply())
        self._is_tab_chosen = self.tabs.value == "Paint"
        self.tabs.add_class("nbkit-tabs")
        self.tabs.observe(self._choose_tab, "value")
        self.steering = widgets.Dropdown(description="steering", layout={"flex": "1 1 150px"})
        self.steering.layout.width = "150px"
        self.steering.observe(self._steer, "value")
        self._top, self._left, self._right, self._tab = (widgets.VBox() for _ in range(4))
        menu = widgets.Box([self.tabs, self.steering], layout={"flex_flow": "row wrap"})
        columns = [_column(self._left, menu, self._tab), _column(self._right)]
        self._fill()
        self._open(Reveal(), self._top, widgets.Box(columns, layout={"flex_flow": "row wrap"}))

    def _fill(self) -> None:
        """Make the panels for the run being steered."""
        run, earlier = self._live, self._views
        self._views = []
        recipe = view_of(run).recipe
        self.reconstructions: Any = None
        if recipe.is_classifier:
            self.reconstructions = self._keep(ConfusionPanel(run, height=RESULTS_HEIGHT))
        elif recipe.predicts and recipe.data.has_labels:
            panel = ReconstructionPanel(run, count=2, height=RESULTS_HEIGHT)
            self.reconstructions = self._keep(panel)
        height = TAB_HEIGHT + RESULTS_HEIGHT * (self.reconstructions is None)
        self.loss = self._keep(LossPanel(run, height=165))
        self.schedule = self._keep(SchedulePanel(run, height=200, loss=False))
        self.timeline = self._keep(TimelinePanel(run, self._steered, self._fork, self._acted), 620)
        self.toolbar = self._keep(
            Toolbar(run, self._steered, self._watched, self._acted, self._label)
        )
        # So that Play, clicked straight after Rewind or Fork, acts on the result.
        self.timeline._actions = self.toolbar._actions = self._actions
        self._makers: dict[str, Callable[[], Panel]] = {
            "Images": lambda: ImagesPanel(run, height),
            "Loader": lambda: LoaderPanel(run, height=max(TAB_HEIGHT, height * 2 // 3)),
            "Samples": lambda: SamplesPanel(run),
            "Layers": lambda: LayerPanel(run, height=height if height == TAB_HEIGHT else None),
            "Latent": lambda: LatentPanel(run, height=TAB_HEIGHT),
            "Paint": lambda: Annotate(run, height=360),
            "Branches": lambda: ComparePanel(self._compared, height),
        }
        self._made: dict[str, Any] = {}
        self._top.children = self.toolbar, self.timeline
        self._left.children = (self.reconstructions,) if self.reconstructions else ()
        self._right.children = self.loss, self.schedule
        self._tab.children = ()
        self._show_tab()
        for view in earlier:
            view.close()

    def _keep(self, view: Any, width: int = COLUMN) -> Any:
        if isinstance(view, Panel):
            view.surface.viewport = view.surface.viewport._replace(width=width)
        view._owned = True
        self._views.append(view)
        return view

    def _panel(self, tab: str) -> Any:
        """A tab's panel is made when it is first needed."""
        with self._lock:
            if tab not in self._made:
                self._made[tab] = panel = self._keep(self._makers[tab]())
                panel._set_visible(tab == self.tabs.value)
                self._tab.children += (panel,)
            return self._made[tab]

    def _tabs_that_apply(self) -> tuple[str, ...]:
        view = view_of(self._live)
        recipe = view.recipe
        model = recipe.model if recipe.has_graph else cast(Any, recipe.model).module
        has_code = all(callable(getattr(model, name, None)) for name in ("encode", "decode"))
        applies = {
            "Images": bool(images_in(view.snapshot()[1])),
            "Samples": recipe.predicts,
            "Latent": has_code and recipe.data.layout.is_plain,
            "Paint": recipe.label_set is not None,
        }
        first = () if recipe.data.has_labels else ("Paint",)
        return tuple(tab for tab in dict.fromkeys(first + TABS) if applies.get(tab, True))

    def _add_images_tab(self) -> None:
        """Add that tab once there are images, and open it unless another has been chosen."""
        if "Images" not in self.tabs.options and "Images" in (tabs := self._tabs_that_apply()):
            chosen = self.tabs.value if self._is_tab_chosen else "Images"
            self.tabs.unobserve(self._choose_tab, "value")
            self.tabs.options, self.tabs.value = tabs, chosen
            self.tabs.observe(self._choose_tab, "value")
            self._show_tab()

    def _choose_tab(self, event: Any) -> None:
        self._is_tab_chosen = True
        self._show_tab()

    def _show_tab(self) -> None:
        chosen = self._panel(self.tabs.value)
        for panel in self._made.values():
            panel._set_visible(panel is chosen)

    @property
    def images(self) -> ImagesPanel:
        """The panel of the images that callbacks have logged."""
        return self._panel("Images")

    @property
    def loader(self) -> LoaderPanel:
        """The `LoaderPanel`."""
        return self._panel("Loader")

    @property
    def samples(self) -> SamplesPanel:
        """The panel of the hardest training and held-out images."""
        return self._panel("Samples")

    @property
    def layers(self) -> LayerPanel:
        """The `LayerPanel`."""
        return self._panel("Layers")

    @property
    def latent(self) -> LatentPanel:
        """The `LatentPanel`."""
        return self._panel("Latent")

    @property
    def paint(self) -> Annotate:
        """The `Annotate` panel."""
        return self._panel("Paint")

    @property
    def branches(self) -> ComparePanel:
        """The panel that compares the run with its forks and branches."""
        return self._panel("Branches")

    @property
    def _panels(self) -> list[Panel]:
        return [view for view in self._views if isinstance(view, Panel)]

    # The run's relatives.

    def _compared(self) -> dict[str, Run | Unopened]:
        """Return the whole family. The earliest go last, where there are too many to picture."""
        members = self._relatives.compared()
        others = [name for name, member in members.items() if member is not self.run]
        others.sort(key=self._choices.__contains__)
        for name in others[: 1 - MOST_PICTURES]:
            members[name] = members.pop(name)
        return members

    def _version(self) -> Any:
        return (
            self.run
            and [(id(r), r.name, view_of(r).status.abandoned) for r in self._relatives.live()],
            id(self.run),
            self.run and bool(images_in(self.run.history)),
        )

    def _is_due(self) -> bool:
        return self._is_open and super()._is_due()

    def _update(self) -> None:
        self._add_images_tab()
        self._choices = choices = self._relatives.steerable()
        self.steering.unobserve(self._steer, "value")
        self.steering.options = list(choices)
        self.steering.value = next(label for label, run in choices.items() if run is self.run)
        self.steering.observe(self._steer, "value")
        self.steering.layout.display = None if len(self.steering.options) > 1 else "none"
        self.toolbar._request_redraw()
        if "Branches" in self._made:
            self.branches._request_redraw()

    def _steer(self, event: Any) -> None:
        if isinstance(chosen := self._choices[event["new"]], Path):
            self._in_background(self._open_saved, chosen)
        else:
            self._problem.attempt(lambda: self._switch(chosen))

    def _open_saved(self, directory: Path) -> None:
        self._switch(self._relatives.open(directory))

    def _label(self) -> str | None:
        """Return what the toolbar calls the run, unless it has no name and no relatives."""
        run = self._live
        has_relatives = len(self._choices) > 1
        names = (name for name, member in self._choices.items() if member is run and has_relatives)
        return next(names, run.name)

    def _switch(self, run: Run) -> None:
        with self._lock:
            self.run = self._relatives.hold(run)
            self._choices = self._relatives.steerable()
            self._fill()
            self._update()

    def _fork(self, step: int | None, keep_labels: bool) -> None:
        self._switch(self._relatives.fork(self._live, step, keep_labels))
        self.tabs.value = "Branches"

    def _shows(self, run: Run) -> bool:
        return run is self._relatives.first or run is self.run

    def _forget(self, run: Run) -> None:
        if self._is_open:
            self._relatives.forget(run)

    def _steered(self) -> Run:
        return self._live

    def _watched(self) -> bool:
        return any(panel.surface.watched for panel in self._panels)

    def _acted(self) -> None:
        for view in self._views:
            view._request_redraw()

    def refresh(self) -> None:
        """Show the present state in every panel now.

        Example:
            >>> nk.Dashboard(run).refresh()
        """
        for view in self._views:
            view.refresh()
        super().refresh()

    def _redraw(self) -> None:
        self._problem.attempt(super().refresh)

    def figure(self, figsize: tuple[float, float] | None = None) -> Figure:
        """Return the panels as one matplotlib figure.

        Args:
            figsize: The width and the height in inches, at least (7, 4.5). Text keeps its size.

        Example:
            >>> nk.Dashboard(run).figure(figsize=(9, 6)).savefig("dashboard.png")
        """
        panels = self.reconstructions, self._made[self.tabs.value], self.loss, self.schedule
        parts = [panel._part(Box(0, 0, 0, 0))[:2] for panel in panels if panel is not None]
        # Those of the lower row grow with what they show. Without results, the tab has both rows.
        tab, rates = (panel.surface.viewport.height for panel in panels[1::2])
        lower = max(tab - 315 * (self.reconstructions is None), rates)
        _, _, width, height = figure_box(figsize, (980, 315 + lower), least=(7, 4.5))
        left, top = round(width * 0.51), max(round(height * 315 / (315 + lower)), 200)
        top = min(top, int(height) - TAB_HEIGHT)
        boxes = [
            Box(x, y, across, down)
            for x, across in ((0, left), (left, width - left))
            for y, down in ((0, top - 5), (top, height - top))
        ]
        if self.reconstructions is None:
            boxes[:2] = [Box(0, 0, left, height)]
        return still([(kind, data, box) for (kind, data), box in zip(parts, boxes, strict=True)])

    def _release(self) -> None:
        self._choices, self._makers = {}, {}
        del self._relatives


def _column(*parts: Any) -> Any:
    return widgets.VBox(parts, layout={"flex": "1 1 400px", "min_width": "0"})
