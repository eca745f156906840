"""Parses arguments, and calls `tuning` and `commands`."""
