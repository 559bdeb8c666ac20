"""The reconstruction panel."""

from __future__ import annotations

from nbkit.base import checks
from nbkit.panels.view import Panel, check_run
from nbkit.plots.reconstruction import ReconstructionData, ReconstructionDrawing
from nbkit.run import Run


class ReconstructionPanel(Panel):
    """Input, reconstruction, target and error for `count` held-out images, with their PSNR.

    A run without validation shows training images.
    """

    drawing = ReconstructionDrawing
    alt_text = "Images beside their reconstructions, targets and errors"
    priority = 2.0

    def __init__(self, run: Run, *, count: int = 3, height: int | None = None) -> None:
        count = checks.integer("ReconstructionPanel: count", count, at_least=1, at_most=16)
        super().__init__(check_run(type(self).__name__, run), height or 40 + 145 * count)
        self._count = count
        self._open(self.surface)

    def _data(self) -> ReconstructionData:
        return ReconstructionData.of(self._live._driver.call("preview", self._count))
