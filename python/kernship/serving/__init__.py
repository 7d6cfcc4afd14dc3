"""Saves and loads exported models, and runs them in ONNX Runtime. Nothing here needs Triton."""
