"""`verl-lite doctor`: tries the product on the user's own devices, with a small model that it makes itself."""
