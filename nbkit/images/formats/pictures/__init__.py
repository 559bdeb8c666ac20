"""Formats that hold one picture, such as PNG, JPEG and HEIC."""
