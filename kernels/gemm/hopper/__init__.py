"""Matrix products on Hopper's tensor cores."""
