"""Attention, and the kernels around it."""
