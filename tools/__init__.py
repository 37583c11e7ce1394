"""The command line. Its commands and flags are public; its Python names are not."""
