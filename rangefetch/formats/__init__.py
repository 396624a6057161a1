"""Parsers over a `read(offset, length)` function."""
