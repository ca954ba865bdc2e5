"""Of verl's utilities, only the scorers are here."""
