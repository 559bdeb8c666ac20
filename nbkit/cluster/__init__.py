"""Worker sessions on Dask. The notebook is the master; `worker/` holds what runs on the workers.

Dask itself is imported when `connect` is first called.
"""

from nbkit.cluster.cluster import Cluster
from nbkit.cluster.connecting import connect
from nbkit.cluster.session import WorkerSession

__all__ = ["Cluster", "WorkerSession", "connect"]
