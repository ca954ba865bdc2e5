"""Runs the user's code in processes of its own, so that a call that hangs or crashes is killed and named."""
