"""Shares the budget among kernels and chooses what to time next."""
