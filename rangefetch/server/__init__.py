"""The daemon's HTTP side: routes, access rules and metrics."""
