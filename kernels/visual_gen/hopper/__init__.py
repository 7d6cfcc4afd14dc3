"""Convolution on Hopper's tensor cores."""
