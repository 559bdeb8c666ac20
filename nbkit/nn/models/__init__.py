"""Models that are assembled from the built-in layers."""
