"""Map-style datasets, their order, and a wids hook that read through a `Client`. They need no torch."""
