"""The core types, the store, and log formats."""
