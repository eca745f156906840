"""What tuning does differently for a language model."""
