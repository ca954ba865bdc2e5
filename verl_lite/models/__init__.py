"""Hugging Face models as they are published: loading, overrides, LoRA and export."""
