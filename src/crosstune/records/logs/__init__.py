"""Readers of other tuners' logs. They parse JSON, and evaluate nothing."""
