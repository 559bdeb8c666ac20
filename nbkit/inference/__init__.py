"""Applies a trained model to batches, images and folders.

An image goes through `read`, `convert`, `predict`, `convert_back` and `write`, in that order.
`restore` takes each file of a folder through all five, and `one_image` an image through four.
`predict` normalises the pixels, and has a `Predictor` run the model on them in `tiles`.
"""
