"""Connections through Dask: to the scheduler, and from worker to worker."""
