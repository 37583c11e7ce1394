"""The export side of each task. Importing one of its modules imports torch and transformers."""
