"""A worker's device: its memory, its process groups, and the trials of its fast paths."""
