"""One FSDP2 engine over stock transformers models. The engine knows nothing of Ray or PPO."""
