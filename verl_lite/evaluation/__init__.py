"""`verl-lite eval`: samples and scores models, and compares them on the same prompts."""
