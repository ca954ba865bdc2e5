"""The parts of verl that reward files and tools import."""
