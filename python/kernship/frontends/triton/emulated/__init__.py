"""What makes Triton's interpreter behave as a GPU does. `..language` puts the parts together."""
