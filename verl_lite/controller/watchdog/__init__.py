"""Turns a dead or hung worker into an error that names the cause.

In each worker, `recorder` and `board` publish progress and collectives, and `keeper` is the parent that learns how
it ended. On each node, `probe` reads all that. On the driver, `monitor` asks the probes, and `judge` decides.
"""
