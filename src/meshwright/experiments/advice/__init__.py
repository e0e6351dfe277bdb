"""Advice on a user's own job: the fewest changes that give nearly all of the gain."""
