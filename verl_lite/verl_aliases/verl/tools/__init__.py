"""What verl's tools are written against."""
