"""HDF5 and Zarr, which hold named arrays in groups."""
