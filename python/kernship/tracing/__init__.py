"""Runs the user's code on fake tensors, and records its launches and operators as traces."""
