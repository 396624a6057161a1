"""From the bytes of a list, a lock or a config to text."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, by JSON's rule. A byte-order mark is dropped."""
    return data.decode(json.detect_encoding(data), errors)
