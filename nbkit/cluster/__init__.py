"""Worker sessions on Dask. `client/` runs in the notebook, and `worker/` on the workers.

Dask itself is imported when `connect` is first called.
"""

from nbkit.cluster.cluster import Cluster
from nbkit.cluster.connect import connect
from nbkit.cluster.session import WorkerSession

__all__ = ["Cluster", "WorkerSession", "connect"]
