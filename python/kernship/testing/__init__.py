"""The conformance suite, and the harness for the kernel library."""
