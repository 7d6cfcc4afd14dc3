"""The registry of kernel modules, and the harness that tests, times and builds them."""
