"""The part of verl that reward files import."""
