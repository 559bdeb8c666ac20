"""The panel that looks at an autoencoder's code."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.backend import get_device
from nbkit.base import checks
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Autoencoder, Module
from nbkit.nn.encoding import probabilities
from nbkit.panels.view import Panel, check_run
from nbkit.panels.widgets.control import Slider
from nbkit.panels.widgets.slices import SliceControls
from nbkit.plots.gallery import GalleryData, GalleryDrawing, mosaic, scattered, stretched
from nbkit.plots.rendering.pictures import channels_caption, side_by_side
from nbkit.plots.rendering.section import Section
from nbkit.run import Run, view_of
from nbkit.run.reporting.figures import display_of

MOST_CROPS, FEWEST_VOLUMES, MOST_VOXELS = 128, 8, 2**21
"""So many crops are encoded at once. Of volumes they are fewer, to keep to so many voxels."""
FURTHEST = 3
"""How many standard deviations a code can be moved along a direction."""
AXES = "axis 1", "axis 2", "axis 3"
_NEEDED = {
    "channels": ("crop",),
    "blend": ("crop", "with", "blend"),
    "directions": ("crop", *AXES),
    "map": (),
}
"""The sliders of each view."""
Picture = Callable[[Section], np.ndarray]
"""Draws what has been computed already, at any plane."""


class LatentPanel(Panel):
    """Shows a model's code: its channels, a blend of two, its main directions, and a map.

    The model needs the methods `encode` and `decode`. If `encode` returns a tuple, such as a mean
    and a variance, the first item is the code.

    Args:
        run: The run to show.
        height: The drawing's height in pixels.

    Example:
        >>> nk.LatentPanel(run)
        <LatentPanel>
    """

    _drawing = GalleryDrawing
    _alt_text = "The latent space"
    _priority = 0.5

    def __init__(self, run: Run, *, height: int = 260) -> None:
        if not view_of(check_run("LatentPanel", run)).recipe.data.layout.is_plain:
            raise ValueError(
                "LatentPanel encodes one array of inputs, but this run's batches have several "
                "fields. Show pictures with moment.log_image in a callback."
            )
        super().__init__(run, height)
        source = view_of(run).recipe.validation or view_of(run).recipe.data
        x, y, _ = source.fixed_examples()
        fitting = max(MOST_VOXELS // x[0].size, FEWEST_VOLUMES) if x.ndim == 5 else MOST_CROPS
        most = min(len(x), fitting, MOST_CROPS)
        self._crops = x[:most].copy()
        strips = (side_by_side(side[: most : max(most // 16, 1)]) for side in (x, y))
        self._scales = display_of(view_of(run).recipe).scales(*strips)
        last = len(self._crops) - 1
        self.view = widgets.Dropdown(options=list(_NEEDED), description="view")
        self.view.layout.flex = "0 0 150px"
        self._values: dict[str, Any] = {}
        self._sliders: dict[str, Slider] = {}
        self.first = self._slider("crop", widgets.IntSlider(0, max=last))
        self.second = self._slider("with", widgets.IntSlider(last, max=last))
        self.blend = self._slider("blend", widgets.FloatSlider(0.5, max=1, step=0.02))
        self.directions = [
            self._slider(name, widgets.FloatSlider(0, min=-FURTHEST, max=FURTHEST, step=0.1))
            for name in AXES
        ]
        self._redraw_on(self.view)
        self.slices = SliceControls(self._request_redraw)
        self.slices.offer(x.shape[1:], self._scales[0].section)
        crop, *others = self._sliders.values()
        rows = (
            widgets.Box(row, layout={"flex_flow": "row wrap"})
            for row in ([self.view, crop], others)
        )
        self._open(self.surface, *rows, self.slices)

    def _slider(self, name: str, slider: Any) -> Any:
        """Give a slider a field for its value, and return the slider."""

        def change(value: Any) -> None:
            check = checks.integer if isinstance(slider, widgets.IntSlider) else checks.number
            checked = check(name, value, at_least=slider.min, at_most=slider.max)
            self._values[name] = round(checked, 6) + 0  # Not -0, nor 1e-16.
            self._request_redraw()

        slider.description, slider.layout.min_width = name, "0"
        self._values[name] = slider.value
        self._sliders[name] = Slider(slider.add_class("nbkit-short"), change, "145px", 44)
        return slider

    def _data(self) -> GalleryData:
        view, section, values = self.view.value, self.slices.section, dict(self._values)
        for name, control in self._sliders.items():
            control.layout.display = None if name in _NEEDED[view] else "none"
            control.show(values[name], self._rewinds)
        choices, compute = (view, *values.values()), partial(self._pictures, view, values)
        title, pictures = self._from_model(choices, compute)
        title = ", ".join(filter(None, [title, channels_caption(*self._scales) * bool(pictures)]))
        return GalleryData(title, tuple(pictures), tuple(p(section) for p in pictures.values()))

    def _pictures(self, view: str, values: dict[str, Any]) -> tuple[str, dict[str, Picture]]:
        """Run the model. Return a title, and the pictures by label."""
        run = self._live
        model: Any = view_of(run).model(tuned=False)
        crops = self._crops
        if not all(
            callable(getattr(model.for_user(), name, None)) for name in ("encode", "decode")
        ):
            return "To have a latent space, a model needs encode and decode.", {}
        is_autoencoder = isinstance(model, Autoencoder)
        if is_autoencoder and model.skips and view in ("blend", "directions"):
            return "With skip connections, a code alone cannot be decoded.", {}
        device = get_device(view_of(run).device)

        def through(method: str, batch: np.ndarray) -> np.ndarray:
            if not isinstance(model, Module):  # Its methods are array code.
                return np.asarray(getattr(model, method)(batch))
            began = time.monotonic()
            with device.active():
                result = new_predictor(model, device).through(method, batch)
            self._rest_after(time.monotonic() - began)
            return result

        def encode(batch: np.ndarray) -> np.ndarray:
            return np.nan_to_num(through("encode", batch))

        def decode(code: np.ndarray) -> Picture:
            output = probabilities(through("decode", code[None])[0], model.image_encoding.head)
            scale = self._scales[1]
            if is_autoencoder and model.residual:  # A correction is drawn around grey.
                output = output + (scale.low + scale.high) / 2
            return lambda section: scale.at(section).rgb(output)

        def draw(crop: np.ndarray) -> Picture:
            return lambda section: self._scales[0].at(section).rgb(crop)

        index, other = values["crop"], values["with"]
        first, second = crops[index], crops[other]
        chosen = {f"crop {index}": draw(first)}
        if view == "channels":
            code = encode(first[None])[0]
            maps = np.moveaxis(code[..., None], -2, 0)[:64] if code.ndim in (3, 4) else [code]

            def channels(section: Section) -> np.ndarray:
                section = section.regridded(first.shape, code.shape)
                return mosaic([stretched(each, section) for each in maps], 1.4)

            label = "each from its least to its most"
            return "The code's channels", chosen | {label: channels}
        if view == "blend":
            (a, b), share = encode(np.stack([first, second])), values["blend"]
            blended = {f"{share:.0%} of the way": decode((1 - share) * a + share * b)}
            return "A blend of two codes", chosen | blended | {f"with crop {other}": draw(second)}
        codes = encode(crops)
        points, axes = main_directions(codes)
        if view == "map":
            label = "each crop at its place along the two main directions"
            tiles = list(map(draw, crops))
            return "A map of the codes", {label: lambda s: scattered([t(s) for t in tiles], points)}
        shifts, start = [values[name] for name in AXES], codes[index]
        moved = start + (np.array(shifts) @ axes).reshape(start.shape)
        shares = np.square(axes).sum(axis=1) / (codes.var(axis=0, dtype=np.float64).sum() or 1)
        title = f"Directions with {', '.join(f'{share:.0%}' for share in shares)} of the variance"
        label = f"moved {', '.join(f'{shift:g}' for shift in shifts)} SD"
        return title, chosen | {"decoded": decode(start), label: decode(moved)}


def main_directions(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each code's place along the three principal axes, and those axes one deviation long."""
    centred = codes.reshape(len(codes), -1).astype(np.float64)
    centred -= centred.mean(axis=0)
    _, vectors = np.linalg.eigh(centred @ centred.T)
    places = np.pad(vectors[:, ::-1][:, :3], [(0, 0), (0, max(3 - len(codes), 0))])
    places *= np.where(places[0] < 0, -1, 1)  # Or the map would flip from frame to frame.
    return places, places.T @ centred / np.sqrt(len(codes))
