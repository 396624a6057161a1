"""This release's number."""

VERSION = "0.2.0"
