"""Image and video generation."""
