"""Models as people bring them: exported from PyTorch, by both of its exporters."""
