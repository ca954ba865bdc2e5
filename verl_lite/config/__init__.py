"""The typed config: its schema, loading, verl's key names, rules and the batch plan."""
