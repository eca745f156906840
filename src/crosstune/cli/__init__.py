"""Parses arguments and calls `api`."""
