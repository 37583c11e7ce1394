"""Orders kernels, and gives each tensor its place."""
