"""Rows from elsewhere than files, and the user's own code for changing and ordering them. It runs in the driver."""
