"""Verified bytes on disk. Knows nothing of the network."""
