"""Loads ops and calls them on PyTorch's tensors. Nothing here needs Triton."""
