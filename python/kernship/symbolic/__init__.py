"""Expressions over dynamic sizes, and proofs about them."""
