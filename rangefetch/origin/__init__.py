"""Verified bytes from outside. Knows nothing of the cache."""
