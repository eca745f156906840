"""crosstune inside other tools."""
