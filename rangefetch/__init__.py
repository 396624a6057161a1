"""Verified, cached byte ranges from HTTP and S3: exactly the origin's bytes, or an error that names the cause."""

from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable

__version__ = "0.1.0"

__all__ = ["Denied", "Error", "Invalid", "NotFound", "ObjectChanged", "OutOfRange", "Unavailable"]
