"""Matrix products that communicate between GPUs."""
