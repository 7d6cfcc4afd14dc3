"""Communicating matrix products on Hopper's tensor cores."""
