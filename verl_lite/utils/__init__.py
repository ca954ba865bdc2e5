"""Small helpers that several packages share. None of them imports torch or Ray."""
