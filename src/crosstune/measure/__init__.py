"""Checks and times built code. It imports no compiler."""
