"""What a daemon and the process that started it tell each other, over a pair of sockets. Each message is one byte."""

SERVING = b"s"
"""From the daemon: it answers requests."""
RELEASED = b"r"
"""From the daemon: it has let go of the cache and the listeners, and only finishes its replies. Another may start."""
QUIT = b"q"
"""To the daemon: no other will follow, so it should stop soon. A closed socket is as SIGTERM."""
