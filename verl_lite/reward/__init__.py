"""Rule rewards: a pool of killable processes that run the user's function or a built-in scorer."""
