"""The export side of each task."""
