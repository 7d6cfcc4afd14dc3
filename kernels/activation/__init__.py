"""Activations, gating and quantisation."""
