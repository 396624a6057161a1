"""`python -m rangefetch.server` is a shard. Calls name its class, which therefore must not be in `__main__`."""

from rangefetch.server.shard import main

main()
