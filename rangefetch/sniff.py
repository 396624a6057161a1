"""Recognising, by its first bytes, what servers send in place of data."""

import re

LENGTH = 512
"""How many bytes decide."""

HTML = "html"
LFS_POINTER = "lfs_pointer"
XML_ERROR = "xml_error"
JSON_ERROR = "json_error"

_PATTERNS = {
    LFS_POINTER: re.compile(rb"version https://(?:git-lfs\.|hawser\.github\.com/spec/)"),
    HTML: re.compile(
        rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html|head|body|title|h1)[\s>]",
        re.IGNORECASE | re.DOTALL,
    ),
    XML_ERROR: re.compile(rb"\s*(?:<\?xml[^>]*>\s*)?<Error>\s*<Code>"),
    JSON_ERROR: re.compile(rb'\s*\{(?:[^{}\n]*,)?\s*"(?:errors?|message|detail)"\s*:'),
}


def recognise(first: bytes) -> str | None:
    """One of the codes above. HTML and LFS_POINTER are also the `reason` of an error that they cause."""
    return next((code for code, pattern in _PATTERNS.items() if pattern.match(first[:LENGTH])), None)
