"""The loader panel."""

from __future__ import annotations

from collections.abc import Hashable

from nbkit.data import GPULoader
from nbkit.panels.view import Panel, check_run
from nbkit.plots.loader import THUMBNAILS, LoaderData, LoaderDrawing
from nbkit.run import Run


class LoaderPanel(Panel):
    """Each slot of a run's loader, or of a bare `GPULoader`. Looking changes no batch."""

    drawing = LoaderDrawing
    alt_text = "The loader's ring of buffers, with the state and first crops of each"
    priority = 0.4

    def __init__(self, source: Run | GPULoader, *, height: int = 260) -> None:
        run = None if isinstance(source, GPULoader) else check_run(type(self).__name__, source)
        super().__init__(run, height)
        self._loader: GPULoader | None = source if isinstance(source, GPULoader) else source.loader
        if run is not None:
            run._driver.call("prefetch")
        self._open(self.surface)

    def _version(self) -> Hashable:
        return super()._version(), self._loader and self._loader.revision

    def _data(self) -> LoaderData:
        assert self._loader is not None
        return LoaderData(tuple(self._loader.inspect(THUMBNAILS)), self._loader.usage())

    def _release(self) -> None:
        super()._release()
        self._loader = None
