"""Front ends that turn other formats into graphs. The compiler does not import them."""
