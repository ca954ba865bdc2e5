"""Generation engines. Token ids go in and token ids come out."""
