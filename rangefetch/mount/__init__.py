"""A corpus as a read-only FUSE file system. Linux only."""
