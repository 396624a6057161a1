"""All that client, daemon and parent agree on. It imports nothing heavier than xxhash."""
