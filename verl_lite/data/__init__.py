"""Prompt files in, token ids out."""
