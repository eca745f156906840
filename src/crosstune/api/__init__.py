"""Wires the packages into the commands."""
