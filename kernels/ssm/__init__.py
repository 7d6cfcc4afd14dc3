"""State-space and linear-attention models."""
