"""How an error travels between processes: a code for its class, a code for its reason, and text for people."""

from urllib.parse import quote, unquote

from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable, printable

CLASSES = {kind.__name__: kind for kind in (NotFound, Denied, OutOfRange, ObjectChanged, Invalid, Unavailable)}


def code_of(error: Error) -> str:
    return next((code for code, kind in CLASSES.items() if isinstance(error, kind)), Unavailable.__name__)


def rebuild(code: str, message: str, reason: str = "") -> Error:
    return CLASSES.get(code, Unavailable)(message).because(reason)


def encode_text(text: str) -> str:
    """Text as a header's value."""
    return quote(text[:2000], safe=" !\"#$&'()*+,/:;<=>?@[]^`{|}", errors="replace")


def decode_text(header: str) -> str:
    return printable(unquote(header), 2000)
