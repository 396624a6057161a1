"""Judging what a backend's reply claims and begins with. No I/O: each function returns, or raises a Fault."""

import re

from rangefetch import sniff
from rangefetch.errors import ObjectChanged
from rangefetch.origin.backend import Head
from rangefetch.origin.faults import AT_ONCE, BRIEF, Fault
from rangefetch.origin.version import Validator
from rangefetch.ranges import PAGE

_MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!--|[a-z][a-z0-9]*[\s/>])[^\x00-\x08]*", re.IGNORECASE)
_MAY_BE_HTML = (".html", ".htm", ".xhtml")
_MAY_BE_DOCUMENTS = (".json", ".jsonl", ".ndjson", ".xml")
_MAY_BE_TEXT = (".json", ".xml", ".txt", ".md", ".log", ".csv", ".tsv", ".yaml", ".yml", *_MAY_BE_HTML)
_NEVER_TEXT = re.compile(
    r"\.(np[yz]|tar|t?gz|bz2|xz|zstd?|zip|bin|idx|mds|parquet|arrow|pt|h5|safetensors|tfrecords?)$"
)


def same_version(reply: Head, size: int, validator: Validator) -> None:
    """Raise unless the reply is of the known version."""
    if reply.validator == validator and reply.size == size and reply.status == 206:
        return
    came = f"{reply.status} with {reply.validator} and " + (
        "no size" if reply.size is None else f"a size of {reply.size} bytes"
    )
    detail = f"{came}, where the object had {validator} and {size} bytes"
    beyond = reply.end is not None and reply.end > size
    if reply.status == 416:
        if reply.size == size:
            raise Fault("bad_range", detail)
        raise Fault("changed", detail, error=ObjectChanged)
    if validator and not reply.validator and reply.status == 200 and reply.size != size:
        # A new version would have a validator too, so a proxy or a portal sent this.
        raise Fault("bad_status", detail)
    if not validator.admits(reply.validator):
        raise Fault("changed", detail, error=ObjectChanged)
    if reply.size not in (None, size) or beyond:
        raise Fault("bad_range", detail, error=ObjectChanged)


def first_bytes(reply: Head, first: bytes, url: str) -> None:
    """Raise if a body is a web page, an error message or a Git LFS pointer where data should be."""
    kind = sniff.recognise(first)
    if reply.start == 0 and kind == sniff.LFS_POINTER:
        raise Fault(
            kind,
            "a Git LFS pointer instead of the data. Use the file's download URL (on Hugging Face, "
            "/resolve/ in place of /raw/ or /blob/)",
            AT_ONCE,
        )
    suspect = reply.start == 0 or reply.html
    name, first = url.partition("?")[0].lower(), first[: sniff.LENGTH]
    size = "" if reply.end is None else f" of {reply.end - reply.start} bytes"
    # Weaker signs count only in a reply that looks generated: it ignores Range and has no validator.
    generated = reply.status == 200 and not reply.validator
    short = len(first) < sniff.LENGTH
    if generated and short and kind in (sniff.XML_ERROR, sniff.JSON_ERROR) and not name.endswith(_MAY_BE_DOCUMENTS):
        raise Fault(sniff.HTML, f"200 with an error document{size} instead of the data. Check the URL", BRIEF)
    if reply.status == 200 and (reply.size or 0) < PAGE and kind is None and sniff.is_text(first):
        by_name = _NEVER_TEXT.search(name) is not None and (generated or reply.text)
        if by_name or (generated and sniff.is_complaint(first) and not name.endswith(_MAY_BE_TEXT)):
            raise Fault(
                sniff.ERROR_TEXT,
                f"200 with a text{size} instead of the data. Check the URL. If the text is the data, make it a source "
                "with stored_bytes = true",
                BRIEF,
            )
    page = (suspect and kind in (sniff.HTML, sniff.HTML_FRAGMENT)) or (
        generated and reply.html and _MARKUP.fullmatch(first)
    )
    if page and not name.endswith(_MAY_BE_HTML):
        raise Fault(
            sniff.HTML,
            f"{reply.status} with an HTML page{size} instead of the data. Check the URL, and whether it needs a login. "
            "If the page is the data, make it a source with stored_bytes = true",
            BRIEF,
            stored=reply.status == 206,  # Portals do not serve ranges of their pages.
        )
