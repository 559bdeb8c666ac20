"""The panel that looks at an autoencoder's code."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.backend import get_device
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Autoencoder, Module
from nbkit.nn.encoding import probabilities
from nbkit.panels.view import Panel, check_run, slider
from nbkit.panels.widgets.slices import SliceControls
from nbkit.plots.gallery import GalleryData, GalleryDrawing, mosaic, scattered, stretched
from nbkit.plots.rendering.pictures import channels_caption, side_by_side
from nbkit.plots.rendering.section import Section
from nbkit.run import Run, view_of
from nbkit.run.reporting.figures import display_of

MOST_CROPS, FEWEST_VOLUMES, MOST_VOXELS = 128, 8, 2**21
"""So many crops are encoded at once. Of volumes they are fewer, to keep to so many voxels."""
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
        self.view = widgets.Dropdown(
            options=["channels", "blend", "directions", "map"], description="view"
        )
        self.view.layout.flex = "0 0 150px"
        self.first, self.second = slider("crop", 0, last, 1, 0), slider("with", 0, last, 1, last)
        self.blend = slider("blend", 0, 1, 0.02, 0.5)
        self.directions = [slider(f"axis {n}", -3, 3, 0.1, 0) for n in (1, 2, 3)]
        self._needed = {
            "channels": [self.first],
            "blend": [self.first, self.second, self.blend],
            "directions": self.directions,
            "map": [],
        }
        self._sliders = [self.first, self.second, self.blend, *self.directions]
        self._redraw_on(self.view, *self._sliders)
        self.slices = SliceControls(self._request_redraw)
        self.slices.offer(x.shape[1:], self._scales[0].section)
        self._open(self.surface, widgets.HBox([self.view, *self._sliders]), self.slices)

    def _data(self) -> GalleryData:
        view, section = self.view.value, self.slices.section
        for control in self._sliders:
            control.layout.display = None if control in self._needed[view] else "none"
        choices = view, *(control.value for control in self._sliders)
        title, pictures = self._from_model(choices, self._pictures)
        title = ", ".join(filter(None, [title, channels_caption(*self._scales) * bool(pictures)]))
        return GalleryData(title, tuple(pictures), tuple(p(section) for p in pictures.values()))

    def _pictures(self) -> tuple[str, dict[str, Picture]]:
        """Run the model. Return a title, and the pictures by label."""
        run, view = self._live, self.view.value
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

        first, second = crops[int(self.first.value)], crops[int(self.second.value)]
        if view == "channels":
            code = encode(first[None])[0]
            maps = np.moveaxis(code[..., None], -2, 0)[:64] if code.ndim in (3, 4) else [code]

            def channels(section: Section) -> np.ndarray:
                section = section.regridded(first.shape, code.shape)
                return mosaic([stretched(values, section) for values in maps], 1.4)

            label = "each from its least to its most"
            return "The code's channels", {"crop": draw(first), label: channels}
        if view == "blend":
            (a, b), share = encode(np.stack([first, second])), self.blend.value
            blended = {f"{share:.0%} of the way": decode((1 - share) * a + share * b)}
            return "A blend of two codes", {"crop": draw(first), **blended, "with": draw(second)}
        codes = encode(crops)
        points, axes = main_directions(codes)
        if view == "map":
            label = "each crop at its place along the two main directions"
            tiles = list(map(draw, crops))
            return "A map of the codes", {label: lambda s: scattered([t(s) for t in tiles], points)}
        shift: Any = np.array([control.value for control in self.directions]) @ axes
        start = codes[int(self.first.value)]
        moved = {"moved, in standard deviations": decode(start + shift.reshape(start.shape))}
        return "Along the main directions", {"decoded": decode(start), **moved}


def main_directions(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each code's place along the three principal axes, and those axes one deviation long."""
    centred = codes.reshape(len(codes), -1).astype(np.float64)
    centred -= centred.mean(axis=0)
    _, vectors = np.linalg.eigh(centred @ centred.T)
    places = np.pad(vectors[:, ::-1][:, :3], [(0, 0), (0, max(3 - len(codes), 0))])
    places *= np.where(places[0] < 0, -1, 1)  # Or the map would flip from frame to frame.
    return places, places.T @ centred / np.sqrt(len(codes))
