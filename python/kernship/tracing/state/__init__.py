"""Finds the Python state that a trace reads and writes: globals, closures, attributes and more."""
