"""Turns a graph and a target into a plan. Internal: nothing here is public."""
