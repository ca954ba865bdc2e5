"""A run's bookkeeping: its folder, checkpoints, record and signals. None of it decides what is learned."""
