"""The panel that looks at an autoencoder's code."""

from __future__ import annotations

import time
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.backend import get_device
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Autoencoder, Module
from nbkit.nn.encoding import probabilities
from nbkit.panels.view import Panel, check_run, slider
from nbkit.plots.gallery import GalleryData, GalleryDrawing, mosaic, scattered, stretched
from nbkit.plots.rendering.pictures import side_by_side
from nbkit.run import Run, view_of
from nbkit.run.reporting.figures import display_of

MOST_CROPS = 128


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
        self._crops, every = x[:MOST_CROPS], max(min(len(x), MOST_CROPS) // 16, 1)
        strips = (side_by_side(side[:MOST_CROPS:every]) for side in (x, y))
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
        self._open(self.surface, widgets.HBox([self.view, *self._sliders]))

    def _data(self) -> GalleryData:
        run, view = self._live, self.view.value
        for control in self._sliders:
            control.layout.display = None if control in self._needed[view] else "none"
        model: Any = view_of(run).model()
        crops = self._crops
        if not all(
            callable(getattr(model.for_user(), name, None)) for name in ("encode", "decode")
        ):
            return GalleryData("To have a latent space, a model needs encode and decode.", (), ())
        is_autoencoder = isinstance(model, Autoencoder)
        if is_autoencoder and model.skips and view in ("blend", "directions"):
            return GalleryData("With skip connections, a code alone cannot be decoded.", (), ())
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

        def decode(code: np.ndarray) -> np.ndarray:
            output = probabilities(through("decode", code[None])[0], model.image_encoding.head)
            scale = self._scales[1]
            if is_autoencoder and model.residual:  # A correction is drawn around grey.
                output = output + (scale.low + scale.high) / 2
            return scale.rgb(output)

        draw = self._scales[0].rgb
        first, second = crops[int(self.first.value)], crops[int(self.second.value)]
        if view == "channels":
            code = encode(first[None])[0]
            maps = np.moveaxis(code, -1, 0)[:64] if code.ndim == 3 else [code]
            pictures = draw(first), mosaic([stretched(values) for values in maps], 1.4)
            return GalleryData(
                "The code's channels", ("crop", "each from its least to its most"), pictures
            )
        if view == "blend":
            a, b = encode(np.stack([first, second]))
            share = self.blend.value
            blended = draw(first), decode((1 - share) * a + share * b), draw(second)
            return GalleryData(
                "A blend of two codes", ("crop", f"{share:.0%} of the way", "with"), blended
            )
        codes = encode(crops)
        points, axes = main_directions(codes)
        if view == "map":
            label = "each crop at its place along the two main directions"
            return GalleryData(
                "A map of the codes", (label,), (scattered(list(map(draw, crops)), points),)
            )
        shift: Any = np.array([control.value for control in self.directions]) @ axes
        start = codes[int(self.first.value)]
        moved = decode(start), decode(start + shift.reshape(start.shape))
        return GalleryData(
            "Along the main directions", ("decoded", "moved, in standard deviations"), moved
        )


def main_directions(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each code's place along the three principal axes, and those axes one deviation long."""
    centred = codes.reshape(len(codes), -1).astype(np.float64)
    centred -= centred.mean(axis=0)
    _, vectors = np.linalg.eigh(centred @ centred.T)
    places = np.pad(vectors[:, ::-1][:, :3], [(0, 0), (0, max(3 - len(codes), 0))])
    places *= np.where(places[0] < 0, -1, 1)  # Or the map would flip from frame to frame.
    return places, places.T @ centred / np.sqrt(len(codes))
