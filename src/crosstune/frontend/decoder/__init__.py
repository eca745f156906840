"""Language models that generate with a cache of keys and values."""
