"""Measurements of rangefetch and its peers. docs/performance.md has the method."""
