"""The `rangefetch` command."""
