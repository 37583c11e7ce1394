"""Quick checks of a driver's optional features. `scripts/compile_checks.py` compiles their shaders."""
