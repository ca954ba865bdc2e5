"""Tools and environments. The user's code runs in supervised processes, and the driver handles the text."""
