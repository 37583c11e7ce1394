"""GLSL templates and the tools that turn them into SPIR-V. Internal: nothing here is public."""
