"""What runs in a Dask worker's process."""
