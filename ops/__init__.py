"""Ops: a thin class each for shapes, kernel call and gradient, and the functions users call."""
