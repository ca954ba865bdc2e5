"""One FSDP2 engine over stock transformers models. It knows nothing of Ray or PPO."""
