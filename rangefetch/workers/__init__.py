"""Processes that receive, sum and write large replies. Every decision stays with the main process."""
