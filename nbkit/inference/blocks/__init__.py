"""Computes the results of a file in independent blocks, which wait on disk until all are there."""
