"""What a kernel is and what it means: its types, its elementwise steps and a NumPy reference."""
