"""Folds, lays out and fuses a model into kernels."""
