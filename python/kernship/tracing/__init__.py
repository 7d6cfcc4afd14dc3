"""Capture: run the user's code on fake tensors, and turn what it launches into ops."""
