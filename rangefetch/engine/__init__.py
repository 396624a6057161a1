"""Joins origin and cache: versions, coalescing and readahead."""
