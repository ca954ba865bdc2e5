"""A run's memory: the estimate, the settings that are chosen from it, and the refusal of what cannot fit."""
