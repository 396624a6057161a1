"""Recognising, by its first bytes, what stands in place of data: a server's message, or a compressed stream."""

import re

LENGTH = 512
"""How many bytes decide."""

HTML = "html"
HTML_FRAGMENT = "html_fragment"
LFS_POINTER = "lfs_pointer"
XML_ERROR = "xml_error"
JSON_ERROR = "json_error"
ERROR_TEXT = "error_text"

_PROLOGUE = rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?"
_PATTERNS = {
    LFS_POINTER: re.compile(rb"version https://(?:git-lfs\.|hawser\.github\.com/spec/)"),
    HTML: re.compile(_PROLOGUE + rb"<(?:!doctype\s+html|html[\s>]|head>|body>)", re.I),
    HTML_FRAGMENT: re.compile(
        _PROLOGUE + rb"(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html|head|body|title|h1)[\s>]", re.I | re.S
    ),
    XML_ERROR: re.compile(rb"\s*(?:<\?xml[^>]*>\s*)?<Error>\s*<Code>"),
    JSON_ERROR: re.compile(rb'\s*\{(?:[^{}\n]*,)?\s*"(?:errors?|message|detail)"\s*:'),
}
_COMPLAINT = re.compile(
    rb"too many requests|try again|rate.?limit|slow down|unavailable|bad gateway|time.?out|timed out|upstream"
    rb"|maintenance|overload|not found|denied|forbidden|unauthori[sz]ed|\berror\b",
    re.IGNORECASE,
)
_COMPRESSIONS = {  # Four bytes or more, since any two are also a token.
    "gzip": re.compile(rb"\x1f\x8b\x08[\x00-\x1f]"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bzip2": re.compile(rb"BZh[1-9]1AY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "zip": re.compile(rb"PK\x03\x04"),
}


def compression(first: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if magic.match(first)), None)


def is_text(first: bytes) -> bool:
    """Whether it is words, in UTF-8. The last character may be cut."""
    text = first.decode(errors="replace").rstrip("\ufffd")
    return "\ufffd" not in text and " ".join(text.split()).isprintable() and re.search("[A-Za-z]{2}", text) is not None


def is_complaint(first: bytes) -> bool:
    """Whether it is all of a short text in the words that servers refuse with."""
    return len(first) < LENGTH and is_text(first) and _COMPLAINT.search(first) is not None


def recognise(first: bytes) -> str | None:
    """One of the codes above. HTML and LFS_POINTER are also the `reason` of an error that they cause."""
    return next((code for code, pattern in _PATTERNS.items() if pattern.match(first[:LENGTH])), None)
