"""Branches and loops. Their bodies are written into the one graph, between operators that mark them."""
