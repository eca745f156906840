"""Opens a language model that keeps past keys and values."""
