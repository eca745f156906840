"""`make gpu-check`: a folder that checks and times the CUDA back end on another machine."""
