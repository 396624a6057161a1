"""Measurements of rangefetch and its peers. README.md beside this file has the method."""
