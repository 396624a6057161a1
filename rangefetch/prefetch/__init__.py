"""Fetching before anybody reads: jobs, plans and pins."""
