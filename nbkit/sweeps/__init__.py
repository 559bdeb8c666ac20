"""Many runs that differ in a few settings, trained in the background and ranked."""

from nbkit.sweeps.sweep import Sweep, sweep
from nbkit.sweeps.trial import Trial

__all__ = ["Sweep", "Trial", "sweep"]
