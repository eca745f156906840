"""The check of a language model."""
