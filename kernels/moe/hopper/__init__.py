"""The experts' products on Hopper's tensor cores."""
