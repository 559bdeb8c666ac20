"""Things that stay on a worker. Each is freed when its handle is dropped, or its session ends."""

from __future__ import annotations

import copy
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.cuda import get_tf32
from nbkit.base.interrupts import uninterrupted
from nbkit.cluster.client.session_client import SessionClient
from nbkit.cluster.client.sessions import Session
from nbkit.cluster.protocol.serialize import Reference, naming_unsendable
from nbkit.cluster.worker.models import ResidentModel
from nbkit.inference import one_image
from nbkit.inference.tiles.tiled_model import Outline, scale_of
from nbkit.nn import Layer
from nbkit.nn.tracing import receptive_field


def _free_with(handle: object, client: SessionClient, key: str) -> None:
    weakref.finalize(handle, client.forget, key).atexit = False


class RemoteResult(Reference):
    """A large result of `session.call`. As an argument of another call there, it is its value.

    `nbytes` is None where the value has no known size.

    Example:
        >>> cluster.session("sums").call(np.ones, 10**6)
        <RemoteResult: ndarray of 8.0 MB in session 'sums'>
    """

    def __init__(self, client: SessionClient, key: str, kind: str, nbytes: int | None) -> None:
        self._client, self._key, self._kind, self.nbytes = client, key, kind, nbytes
        _free_with(self, client, key)

    @uninterrupted
    def fetch(self) -> Any:
        """Return a copy of the value.

        Example:
            >>> cluster.session("sums").call(np.ones, 10**6).fetch().shape
            (1000000,)
        """
        return self._client.fetch(self._key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.fetch(), dtype)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This is a handle, which has no {name!r}. fetch() gives its value.")

    def __repr__(self) -> str:
        size = "" if self.nbytes is None else f" of {self.nbytes / 1e6:,.1f} MB"
        return f"<RemoteResult: {self._kind}{size} in session {self._client.token.session!r}>"


class RemoteModel:
    """A model that `session.register` has put on a worker's device. Only inputs and outputs travel.

    If the session moves to another worker, the model is sent again.

    Example:
        >>> cluster.session("serving").register(run.model)(np.zeros((2, 16, 16, 3))).shape
        (2, 16, 16, 3)
    """

    def __init__(self, session: Session, model: Layer, device: str) -> None:
        self._shape = model.built_input_shape()
        self._session = session
        self._model, self._device, self._tf32 = copy.deepcopy(model), device, get_tf32()
        self._held: tuple[SessionClient | None, str] = None, ""
        with naming_unsendable({"model": model}):
            session.retrying(self._resident)

    def _resident(self, client: SessionClient) -> ResidentModel:
        if self._held[0] is not client:
            state = client.state(scope=secrets.token_hex(8))
            self._held = client, state.register(self._model, self._device, self._tf32)
            _free_with(self, client, self._held[1])
        return client.remote(ResidentModel, self._held[1])

    @uninterrupted
    def _ask(self, request: Callable[[ResidentModel], Any]) -> Any:
        return self._session.retrying(lambda client: request(self._resident(client)))

    def __call__(self, batch: Any) -> np.ndarray:
        """Return the model's output for a batch, as calling the model does."""
        return self._ask(lambda model: model.forward(np.asarray(batch)))

    def predict(self, image: Any, *, axes: str | None = None) -> np.ndarray:
        """Return what the model's own `predict` does.

        Args:
            image: An array, a PIL image or a file, which is read on this machine.
            axes: What the image's axes are, as for `get_images`.

        Example:
            >>> remote = cluster.session("serving").register(run.model)
            >>> remote.predict(np.zeros((50, 70, 3), np.uint8)).shape
            (50, 70, 3)
        """

        def compute(pixels: np.ndarray) -> np.ndarray:
            return self._ask(lambda model: model.predict(pixels))

        def outline(shape: Shape) -> Outline:
            return self._ask(lambda model: model.outline(shape))

        encoding, scale = self._model.image_encoding, scale_of(receptive_field(self._model))
        return one_image.through(compute, outline, image, self._shape, encoding, scale, axes)

    def __reduce__(self) -> Any:
        raise TypeError("the handle of a registered model stays here (pass the model itself)")

    def __repr__(self) -> str:
        return f"<RemoteModel: {type(self._model).__name__} in session {self._session.name!r}>"
