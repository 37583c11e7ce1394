"""Runs plans. It imports no compiler."""
