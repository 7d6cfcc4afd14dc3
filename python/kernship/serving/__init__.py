"""Running ops and exported models from Python. Nothing here needs Triton."""
