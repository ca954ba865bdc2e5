"""From prompts to scored trajectories. `collector` is what the trainer calls; docs/architecture.md has the map."""
