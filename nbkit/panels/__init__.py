"""Refreshable views of a run, as ipywidgets."""

from nbkit.panels.dashboard import Dashboard
from nbkit.panels.inspecting.compare import compare
from nbkit.panels.inspecting.confusion import ConfusionPanel
from nbkit.panels.inspecting.latent import LatentPanel
from nbkit.panels.inspecting.layers import LayerPanel
from nbkit.panels.inspecting.loss import LossPanel
from nbkit.panels.inspecting.reconstruction import ReconstructionPanel
from nbkit.panels.steering.annotate import Annotate
from nbkit.panels.steering.loader import LoaderPanel
from nbkit.panels.steering.schedule import SchedulePanel

__all__ = [
    "Annotate",
    "ConfusionPanel",
    "Dashboard",
    "LatentPanel",
    "LayerPanel",
    "LoaderPanel",
    "LossPanel",
    "ReconstructionPanel",
    "SchedulePanel",
    "compare",
]
