"""Whole tasks, built on a loaded program."""
