"""Parsers that the client shares with the commands. They do no I/O of their own."""
