"""The loader panel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.batches import GPULoader
from nbkit.batches.batches import ReadStats
from nbkit.batches.loading.loader import Loader, Slot
from nbkit.panels.view import Panel, check_run, version_of
from nbkit.panels.widgets.control import LiteralField
from nbkit.panels.widgets.slices import SliceControls
from nbkit.panels.widgets.surface import Pointer
from nbkit.plots.fields import FieldsData, FieldsDrawing, is_picture
from nbkit.plots.loader import THUMBNAILS, LoaderData, LoaderDrawing, shown_samples
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Display, Scale, side_by_side
from nbkit.plots.slot import SlotData, SlotDrawing
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.engine.overrides import Overrides
from nbkit.run.reporting.figures import display_of


class LoaderPanel(Panel):
    """Shows each slot of a loader, and whether training waits for data.

    Click a slot for each field of its batch, and a crop for its source. Looking changes no batch.

    Args:
        source: A run, or a bare `GPULoader`.
        height: The drawing's height in pixels.

    Example:
        >>> nk.LoaderPanel(run)
        <LoaderPanel>
    """

    _drawing = LoaderDrawing
    _alt_text = "The loader's ring of buffers, with the state and first crops of each"
    _priority = 0.4

    def __init__(self, source: Run | GPULoader, *, height: int = 290) -> None:
        run = None if isinstance(source, GPULoader) else check_run("LoaderPanel", source)
        super().__init__(run, height)
        self._bare = source if isinstance(source, GPULoader) else None
        self._close_up: SlotData | FieldsData | None = None
        self._made_from = Overrides()
        self._display = Display() if run is None else display_of(view_of(run).recipe)
        self._scale: Scale | None = None
        self._empty_at: Hashable = None
        self.slot = widgets.Dropdown(
            options=["all"], description="slot", layout={"flex": "1 1 90px"}
        )
        self.slot.observe(lambda _: self._problem.attempt(self._look_at_slot), "value")
        self.surface.listen(self._pointed, "drags")
        self._settings = {name: self._setting(name) for name in ("buffers", "workers") if run}
        self.controls = {name: control.field for name, control in self._settings.items()}
        if run is not None:
            view_of(run).call(commands.Prefetch())
        self.slices = SliceControls(self._request_redraw)
        fields = view_of(run).recipe.data.layout.fields if run else ()
        shape = next((field.shape for field in fields if is_picture(field)), ())
        self.slices.offer(shape, self._display.section)
        self._open(self.surface, widgets.HBox([self.slot, *self._settings.values()]), self.slices)

    def _setting(self, name: str) -> LiteralField:
        def change(value: int) -> None:
            self._live.set_loader(**{name: value})
            self._request_redraw()

        return LiteralField("int", change, "110px", description=name)

    @property
    def _loader(self) -> Loader:
        return self._bare or view_of(self._live).loader

    def _pointed(self, pointer: Pointer) -> None:
        drawing: Any = self._renderer.drawing
        if pointer.phase != "down" or drawing is None:
            return
        if isinstance(drawing, LoaderDrawing):
            if (index := drawing.slot_at(pointer.x, pointer.y)) is not None:
                self.slot.value = index
        elif isinstance(drawing, FieldsDrawing):
            self.slot.value = "all"
        elif self._close_up is not None:
            crop = next(
                (i for i, box in enumerate(drawing.crops) if box.contains(*pointer[1:])), None
            )
            if crop is None:
                self.slot.value = "all"
            else:
                self._problem.attempt(lambda: self._look_at_crop(crop))

    def _look_at_slot(self) -> None:
        """Keep a copy, as the ring moves on."""
        if not isinstance(self.slot.value, int):
            self._close_up = None
            self._request_redraw()
        else:  # Nothing is drawn until all is ready, as the close-up would wait behind that frame.
            slot = self._loader.slot(self.slot.value)
            if not any(samples.size for samples in slot.samples):
                self.slot.value = "all"
                raise ValueError(f"Slot {slot.index} holds no batch just now.")
            if self.run is not None:  # A later edit must not change where these crops are from.
                self._made_from = view_of(self.run).overrides
            self._show_close_up(slot, 0)

    def _look_at_crop(self, crop: int) -> None:
        assert self._close_up is not None
        self._show_close_up(self._close_up.slot, crop)

    def _show_close_up(self, slot: Slot, crop: int) -> None:
        names = [field.name for field in slot.fields if is_picture(field)]
        if slot.fields and names != ["x", "y"]:
            self._close_up = FieldsData(slot)
            return self._request_redraw()
        source = None
        if self.run is not None and slot.batch is not None:
            run = view_of(self.run)
            source = self._made_from.data(run.recipe).crop_provenance(
                slot.batch, run.recipe.seed, crop
            )
        self._close_up = SlotData(slot, crop, source, self._display)
        self._request_redraw()

    def _version(self) -> Hashable:
        if self._close_up is not None:
            return self._kind(self._close_up).layout(self._close_up), self.surface.viewport
        return super()._version(), self._loader.revision

    def _kind(self, data: Any) -> type[Drawing[Any]]:
        kinds: dict[type, type[Drawing[Any]]] = {SlotData: SlotDrawing, FieldsData: FieldsDrawing}
        return kinds.get(type(data), LoaderDrawing)

    def _data(self) -> LoaderData | SlotData | FieldsData:
        loader = self._loader
        supply = (
            ReadStats() if self.run is None else view_of(self.run).call(commands.GetReadStats())
        )
        if len(self.slot.options) != loader.n_buffers + 1:
            self.slot.options = ["all", *range(loader.n_buffers)]
        values = {"buffers": loader.n_buffers, "workers": supply.workers}
        for name, control in self._settings.items():
            control.show(values[name], self._rewinds)
        section = self.slices.section
        if isinstance(close_up := self._close_up, SlotData):
            return close_up._replace(display=close_up.display.at(section))
        if close_up is not None:
            return close_up._replace(section=section)
        slots = tuple(loader.inspect(THUMBNAILS, part=section.of_each))
        self._refill(slots)
        filled = [samples for samples in map(shown_samples, slots) if samples is not None]
        if self._scale is None and filled:  # Once, so that the thumbnails do not flicker.
            alike = [samples for samples in filled if samples.shape[1:] == filled[0].shape[1:]]
            strip = side_by_side(np.concatenate(alike))
            self._scale = self._display.fitted(self._display.inputs, strip)
        scale = self._scale or Scale()
        return LoaderData(slots, loader.usage(), supply.hits, supply.skipped, scale)

    def _refill(self, slots: Sequence[Slot]) -> None:
        """Have a halted run fill its ring again, once, after a rewind or an edit has emptied it."""
        run, earlier, self._empty_at = self.run, self._empty_at, None
        if run is not None and run.state != "running" and all(s.state == "empty" for s in slots):
            self._empty_at = version_of(run)
            if self._empty_at != earlier:
                view_of(run).call(commands.Prefetch())

    def _release(self) -> None:
        super()._release()
        self._bare = None
