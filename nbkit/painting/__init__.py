"""Painting on a run's images: a script for the browser, and the Python that answers it."""

from nbkit.painting.assets import javascript, stylesheet
from nbkit.painting.painter import Painter

__all__ = ["Painter", "javascript", "stylesheet"]
