"""Compiles the launches of a capture, plans its memory, and assembles the op."""
