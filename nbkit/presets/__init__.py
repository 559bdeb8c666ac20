"""Ready runs for common tasks."""

from nbkit.presets.preset import preset

__all__ = ["preset"]
