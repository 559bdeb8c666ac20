"""Things that stay on a worker. Each is freed when its handle is dropped, or its session ends."""

from __future__ import annotations

import copy
import functools
import secrets
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backend.cuda import get_tf32
from nbkit.cluster.berth import Berth
from nbkit.cluster.parcels import Referable
from nbkit.nn import Layer
from nbkit.nn.inference import prediction
from nbkit.nn.inference.predictor import scale_of

if TYPE_CHECKING:
    from nbkit.cluster.session import WorkerSession


def _tie(handle: object, berth: Berth, key: str) -> None:
    weakref.finalize(handle, berth.forget, key).atexit = False


class RemoteResult(Referable):
    """A large result of `session.call`. As an argument of another call there, it is its value.

    `nbytes` is None where it has no known size.
    """

    def __init__(self, berth: Berth, key: str, kind: str, nbytes: int | None) -> None:
        self._berth, self._key, self._kind, self.nbytes = berth, key, kind, nbytes
        _tie(self, berth, key)

    def fetch(self) -> Any:
        """A copy of the value."""
        return self._berth.fetch(self._key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.fetch(), dtype)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This is a handle, which has no {name!r}. fetch() gives its value.")

    def __repr__(self) -> str:
        size = "" if self.nbytes is None else f" of {self.nbytes / 1e6:,.1f} MB"
        return f"<RemoteResult: {self._kind}{size} in session {self._berth.ticket.session!r}>"


class RemoteModel:
    """A model that `session.register` has put on a worker's device. Only inputs and outputs travel.

    If the session moves to another worker, the model is sent again.
    """

    def __init__(self, session: WorkerSession, model: Layer, device: str) -> None:
        self._shape = model._check_built()
        self._session = session
        self._made_of = copy.deepcopy(model), device, get_tf32()
        self._held: tuple[Berth | None, str] = None, ""
        session._insisting(self._key_in)

    def _key_in(self, berth: Berth) -> str:
        if self._held[0] is not berth:
            key = berth.ask("session", "register", *self._made_of, scope=secrets.token_hex(8))
            self._held = berth, key
            _tie(self, berth, self._held[1])
        return self._held[1]

    def _ask(self, method: str, values: np.ndarray) -> np.ndarray:
        return self._session._insisting(
            lambda berth: berth.ask(self._key_in(berth), method, values)
        )

    def __call__(self, batch: Any) -> np.ndarray:
        """As calling the model."""
        return self._ask("forward", np.asarray(batch))

    def predict(self, image: Any, *, axes: str | None = None) -> np.ndarray:
        """As `model.predict`. A file is read on this machine."""
        model, ask = self._made_of[0], functools.partial(self._ask, "predict")
        return prediction.predict(ask, image, self._shape, model._encoding, scale_of(model), axes)

    def __reduce__(self) -> Any:
        raise TypeError("the handle of a registered model stays here (pass the model itself)")

    def __repr__(self) -> str:
        return f"<RemoteModel: {type(self._made_of[0]).__name__} in session {self._session.name!r}>"
