"""Turns the graph of a language model into that of one step on its cache."""
