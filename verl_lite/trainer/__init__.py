"""The driver: the training loop and what it keeps."""
