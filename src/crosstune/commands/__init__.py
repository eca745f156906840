"""The commands other than `tune`, each in a file of its name."""
