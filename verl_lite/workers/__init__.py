"""The roles that live side by side in each `WorkerDict`."""
