"""`kernship.jit`: captures an op for each kind of call, and keeps it for later calls."""
