"""Starting a daemon for a command, and keeping it running for as long as the command needs it."""
