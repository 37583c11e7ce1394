"""Kernel families. Each offers the legal variants of its templates with their costs, and fills in the chosen one."""
