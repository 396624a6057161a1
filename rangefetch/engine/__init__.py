"""Joins origin and cache: versions, coalescing, readahead and prefetch."""
