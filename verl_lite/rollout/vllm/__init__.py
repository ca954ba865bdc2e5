"""Generation on vLLM, inside each worker."""
