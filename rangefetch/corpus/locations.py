"""A location is a normalized URL or a local path. Nothing here does I/O."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote, unquote

from rangefetch import schemes, urls
from rangefetch.errors import SHOWN_PATH, Invalid, printable

ANY_SCHEME = f"({'|'.join(schemes.PUBLIC)})"

_SCHEME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*://")
_URL = re.compile(rf"{_SCHEME.pattern}\S|pipe:")
_MISTYPED = re.compile(f"{ANY_SCHEME}(:|//)", re.IGNORECASE)
_NO_FILE = re.compile(r"[0-9]*|download|content|.*\.(php|aspx?|ashx|cgi|jsp)", re.IGNORECASE)
_LITERAL = tuple(f"{one.name}://" for one in schemes.SCHEMES.values() if one.literal)


def is_url(line: str) -> bool:
    """Whether a line of a list is meant as a URL, valid or not."""
    return _URL.match(line) is not None


def is_remote(location: str) -> bool:
    return _SCHEME.match(location) is not None


def is_source(location: str) -> bool:
    """Whether it is a source's NAME://PATH. Only the daemon knows whether that source can be listed."""
    return is_remote(location) and location.partition("://")[0] not in urls.RESERVED


def identity(location: str) -> str:
    """Equal for two spellings of one file."""
    return location if is_remote(location) else os.path.abspath(location)


def show(location: str) -> str:
    return urls.redact(location) if is_remote(location) else printable(location, SHOWN_PATH)


def locate(text: str, named_by: str = "") -> str:
    """The location that someone wrote, in the file at `named_by` if any."""
    if text[:7].lower() == "file://":
        text = unquote(text[7:].removeprefix("localhost"))
    elif is_remote(text):
        return urls.normalize(text)
    if text.startswith("pipe:"):
        raise Invalid("'pipe:' commands are never run. Give the URL that the command fetches.")
    if _MISTYPED.match(text) or "://" in text or "\0" in text or not text:
        raise Invalid(f"'{urls.redact(text)}' is neither a URL, such as https://host/path, nor a path")
    try:
        os.fsencode(text)
    except UnicodeError:
        raise Invalid(f"'{printable(text)}' has characters that no path can hold") from None
    if is_remote(named_by):
        raise Invalid(
            f"'{printable(text)}' is a local path, which a remote file may not name. "
            "If you trust that file, pass a local copy of it."
        )
    return os.path.expanduser(text)


def _without_query(location: str) -> str:
    return location.partition("?")[0] if is_encoded(location) else location


def is_encoded(location: str) -> bool:
    return is_remote(location) and not location.startswith(_LITERAL)


def base_name(location: str) -> str:
    return _without_query(location).rpartition("/")[2]


def names_no_file(location: str) -> bool:
    """Whether it looks like a download link, whose last step is a number or a script."""
    name = base_name(location)
    return _NO_FILE.fullmatch(name) is not None or ("." not in name and _without_query(location) != location)


def is_folder_url(location: str) -> bool:
    bucket = location.count("/") == 2 and schemes.of(location).buckets
    return is_remote(location) and (location.endswith("/") or bucket)


def folder_of(location: str) -> str:
    """With its final slash; empty for the current folder."""
    return "".join(_without_query(location).rpartition("/")[:2])


def inside(folder: str, name: str) -> str:
    """The location of the file with this literal name."""
    if folder and not folder.endswith("/"):
        folder += "/"
    name = "/".join(step for step in name.split("/") if step != ".")
    if is_encoded(folder):
        name = quote(name, safe="/:@=+,!$&'()*;", errors="replace")
    return locate(folder + name if folder else f"./{name}" if ":" in name or name[:1] == "~" else name)


def steps(location: str) -> list[str]:
    """The host, bucket or source, if any, and each decoded step of the path."""
    if not is_remote(location):
        return os.path.abspath(location).split("/")
    scheme, _, rest = _without_query(location).partition("://")
    host, *path = (f"{scheme}/{rest}" if is_source(location) else rest).split("/")
    if is_encoded(location):
        # An encoded slash stays encoded: it is part of one name, not a step into a folder.
        path = [unquote(step, errors="surrogateescape").replace("/", "%2F") for step in path]
    return [host.rpartition("@")[2], *path]


def relative_names(files: Sequence[str], folders: Iterable[str]) -> Iterator[str]:
    """Each file's path below the deepest folder that holds all the files and folders."""
    one_in_each = [*{folder_of(file): file for file in files}.values(), *(inside(folder, "x") for folder in folders)]
    parents = [steps(location)[:-1] for location in one_in_each]
    first, last = min(parents, default=[]), max(parents, default=[])
    shared = next((at for at, step in enumerate(first) if step != last[at]), len(first))
    return ("/".join(filter(None, steps(location)[shared:])) for location in files)
