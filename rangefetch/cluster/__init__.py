"""Prefetching on many nodes."""
