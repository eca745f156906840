"""Where candidates are built and timed: here, over ssh, on a Ray cluster, or offline."""
