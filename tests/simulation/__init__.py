"""The daemon's core on a fake network and disk, in virtual time. An `async def` test gets it as `world`."""
