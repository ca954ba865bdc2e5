"""The command lines. They load and check first, and only then import the heavy parts."""
