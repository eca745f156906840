"""Turns a candidate into object code, and the winners into an artifact."""
