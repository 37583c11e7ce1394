"""Writes the GLSL through which a template reaches memory."""
