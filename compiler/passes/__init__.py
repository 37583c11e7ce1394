"""Functions from IR to IR, each of which decides one thing."""
