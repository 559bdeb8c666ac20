"""The loss panel."""

from __future__ import annotations

from nbkit.panels.series import Thinned, edit_epochs, horizon
from nbkit.panels.view import Panel, check_run
from nbkit.plots.loss import LossData, LossDrawing
from nbkit.run import Run


class LossPanel(Panel):
    """The training and validation loss, with the edits marked."""

    _drawing = LossDrawing
    _alt_text = "Training and validation loss over the epochs"

    def __init__(self, run: Run, *, height: int = 240) -> None:
        super().__init__(check_run(type(self).__name__, run), height)
        self._series = Thinned("loss"), Thinned("validation/loss")
        self._open(self.surface)

    def _data(self) -> LossData:
        status, history = self._live._driver.snapshot()
        training, validation = (series.curve(history, status) for series in self._series)
        return LossData(training, validation, horizon(status), edit_epochs(status))
