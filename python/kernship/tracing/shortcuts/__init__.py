"""Proves that code computes the same on its path for compilers as in a plain call.

`answers` is what a trace tells the code, and `proof` follows the plain call's paths and compares
them with that trace. The other modules give a trace's tensors a form that can be compared.
"""
