"""Writes a model as a BioImage.IO package. `package.py` puts the other modules' parts together."""
