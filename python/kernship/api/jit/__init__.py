"""Calls from Python: of an op, and of a function under `kernship.jit`."""
