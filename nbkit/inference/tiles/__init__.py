"""Runs a model on an image or a volume of any size, in tiles and within the memory."""
