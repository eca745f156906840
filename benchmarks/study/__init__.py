"""The study of cost models on public GPU logs."""
