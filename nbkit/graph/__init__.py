"""Computations as graphs of primitives: their gradients, and their lowering to a plan."""
