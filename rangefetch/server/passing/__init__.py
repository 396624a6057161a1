"""Passing a run's other requests on to their store: writes, and reads outside the run's data.

`choice.py` decides whether a request is passed on, each dialect's file makes a `Passage` of it, and `relay.py` carries
that out. Nothing is cached, retried or given a deadline, and no success is reported but the store's own.
"""
