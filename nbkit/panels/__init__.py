"""Refreshable views of a run, as ipywidgets."""

from nbkit.panels.compare import compare
from nbkit.panels.dashboard import Dashboard
from nbkit.panels.latent import LatentPanel
from nbkit.panels.layers import LayerPanel
from nbkit.panels.loader import LoaderPanel
from nbkit.panels.loss import LossPanel
from nbkit.panels.reconstruction import ReconstructionPanel
from nbkit.panels.schedule import SchedulePanel

__all__ = [
    "Dashboard",
    "LatentPanel",
    "LayerPanel",
    "LoaderPanel",
    "LossPanel",
    "ReconstructionPanel",
    "SchedulePanel",
    "compare",
]
