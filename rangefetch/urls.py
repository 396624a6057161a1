"""URLs as users write them, and the daemon's routes that stand for them.

    http://HOST/PATH?QUERY   /http/HOST/PATH?QUERY   already encoded: passed on byte for byte
    s3://BUCKET/KEY          /s3/BUCKET/KEY          the key is literal, and encoded once in the route
    gs://, az://             /gs/..., /az/...        as for s3
    hf://datasets/ORG/...    /hf/datasets/ORG/...    literal, like a key
    NAME://PATH              /NAME/PATH              under the source NAME; already encoded

`normalize` changes only what cannot matter to an origin, so two URLs that differ stay two objects.
"""

import re
from collections.abc import Container
from functools import lru_cache
from urllib.parse import quote, unquote

from rangefetch import schemes
from rangefetch.errors import SHOWN_PATH, Invalid, printable

MAX_URL = 16 * 1024

WEB = tuple(name for name, scheme in schemes.SCHEMES.items() if scheme.port)
_LITERAL = tuple(name for name, scheme in schemes.SCHEMES.items() if scheme.literal)
RESERVED = (*schemes.SCHEMES, "metrics", "rangefetch")
"""What a source cannot be called."""

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

_ASCII = "".join(map(chr, range(0x21, 0x7F)))
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_AUTHORITY = re.compile(r"(?:(.*)@)?(\[[0-9A-Za-z:.%]+\]|[^\s:@\[\]\\%]+)(?::([0-9]{0,5}))?")
_AFTER_SCHEME = re.compile(r"([^/?]*)(.*)", re.DOTALL)
_OUR_SCHEME = re.compile(r"^\s*(?:rangefetch://\s*)*", re.IGNORECASE)
# The second form is a password with a slash in it, known by a "port" that is no number.
_USERINFO = re.compile(r"^(?=((?:[A-Za-z0-9._-]+:/+|/https?/)?))\1(?:[^/?:\[]*:(?![0-9]*(?:[/?]|$))[^@]*@|[^/?]*@)+")
_TWO_SPELLINGS = re.compile("[\u00df\u1e9e\u03c2\u200c\u200d]")  # Python encodes these by IDNA 2003, browsers by 2008.
_SECRET_NAME = re.compile("key|token|sig|secret|pass|pw|auth|cred|code|sess|priv|access|client|user|^[sa]id$|^pin$")
_PLAIN = re.compile(  # A name that chooses a file, or a short name whose value is too simple to be a secret.
    r"[a-z_-]*(id|file|files|name|path|dir|version|rev|revision|ref|format|type|export|download|generation)=[^?&;=@]*"
    r"|[a-z_-]{1,16}=([0-9]{0,3}|true|false|media)"
)
_BUCKET = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._:-]{0,254}")


@lru_cache(maxsize=64)  # A request takes its URL apart several times.
def split(url: str) -> tuple[str, str, str]:
    """The scheme, the authority (or bucket), and all the rest of a normalized URL."""
    scheme, _, rest = url.partition("://")
    match = _AFTER_SCHEME.fullmatch(rest)
    assert match is not None
    return scheme, match[1], match[2]


def redact(url: str) -> str:
    """The URL without its userinfo and query, where secrets live."""
    url = _OUR_SCHEME.sub("", url)
    if not ("://" in url and schemes.of(url).literal):
        url, mark, _ = _USERINFO.sub(r"\1", url).partition("?")
        url += "?..." if mark else ""
    return printable(url, SHOWN_PATH)


def has_secrets(url: str) -> bool:
    """Whether a normalized URL has parts that must never be stored."""
    scheme, authority, rest = split(url)
    return scheme not in _LITERAL and ("?" in rest or (scheme in WEB and "@" in authority))


def public_query(url: str) -> str:
    """The parameters of an encoded URL that plainly are no secret, sorted, after a question mark. Empty if none is."""
    pairs = sorted(filter(_is_public, url.partition("?")[2].split("&")), key=unquote)
    return f"?{'&'.join(map(unquote, pairs))}" if pairs else ""


def _is_public(pair: str) -> bool:
    name, _, value = unquote(pair).lower().partition("=")
    return bool(pair) and not _SECRET_NAME.search(name) and bool(_PLAIN.fullmatch(f"{name}={value}"))


def can_be_locked(url: str) -> bool:
    """Whether a normalized URL has no password, and no parameter that could be a secret."""
    base, _, query = url.partition("?")
    return not has_secrets(url) or (not has_secrets(base) and all(map(_is_public, query.split("&"))))


def normalize(url: str) -> str:
    """The one spelling of a URL. Raises Invalid if it is none."""
    if len(url) > MAX_URL:
        raise Invalid(f"a URL of {len(url)} characters is over the limit of {MAX_URL}")
    scheme, found, rest = url.lstrip().partition("://")
    if not found or not NAME.fullmatch(scheme):
        raise Invalid(f"'{redact(url)}' is not a URL. Expected an {schemes.in_words()} one, or a source's NAME://PATH.")
    if scheme.lower() in RESERVED:
        scheme = scheme.lower()
    if scheme == "rangefetch":
        return normalize(rest.lstrip() if not rest.lstrip().lower().startswith("rangefetch:") else "")
    try:
        if scheme in _LITERAL:
            rest.encode()
            if scheme in schemes.PUBLIC and "az" not in (scheme, schemes.of(scheme).route):  # Azure has its own forms.
                _require_bucket(f"{scheme}://{rest}")
            return f"{scheme}://{rest}"
        if scheme not in WEB:
            return f"{scheme}://{_escape(_checked(rest, url))}"
        rest = _checked(rest.partition("#")[0], url)
        _, authority, target = split("://" + rest)
        slash = "" if target.startswith("/") else "/"
        return f"{scheme}://{_authority(scheme, authority, url)}{slash}{_escape(target)}"
    except UnicodeError:
        raise Invalid(f"'{redact(url)}' has characters that no URL can hold") from None


def _require_bucket(url: str) -> None:
    if not _BUCKET.fullmatch(url.partition("://")[2].partition("/")[0]):
        raise Invalid(f"'{redact(url)}' has no valid bucket or repository name")


def source_path(url: str, literal: bool) -> str:
    """The PATH of a source's NAME://PATH. In a `literal` store, `?` and `#` are parts of a name."""
    path = _escape(_checked(url.partition("://")[2], url))
    return path.replace("?", "%3F").replace("#", "%23") if literal else path.partition("#")[0]


def _checked(rest: str, url: str) -> str:
    if _CONTROL.search(rest := rest.rstrip()):
        raise Invalid(f"'{redact(url)}' contains a control character")
    return rest


def _escape(text: str) -> str:
    return quote(text, safe=_ASCII, errors="surrogateescape")


def _authority(scheme: str, authority: str, url: str) -> str:
    match = _AUTHORITY.fullmatch(authority)
    if match is None or (match[3] and not 0 < int(match[3]) < 65536):
        raise Invalid(f"'{redact(url)}' has no valid host and port")
    userinfo, host, port = match.groups()
    if _TWO_SPELLINGS.search(host):
        raise Invalid(f"'{redact(url)}' has a host whose letters stand for two different names. Write its xn-- form.")
    host = host.lower() if host.isascii() else host.encode("idna").decode()
    if port and int(port) != schemes.of(scheme).port:
        host = f"{host}:{int(port)}"
    return f"{_escape(userinfo)}@{host}" if userinfo else host


def origin_of(url: str) -> str:
    """`scheme://host:port` or `scheme://bucket` of a normalized URL: the scope of a credential."""
    scheme, authority, _ = split(url)
    return f"{scheme}://{authority if scheme in _LITERAL else authority.rpartition('@')[2]}"


def to_route(url: str, literal_sources: Container[str] = ()) -> str:
    """The request target that asks the daemon for a URL. `source_path` explains a literal source."""
    scheme, _, rest = (url := normalize(url)).partition("://")
    if scheme not in schemes.SCHEMES:
        return f"/{scheme}/{source_path(url, scheme in literal_sources)}"
    return f"/{schemes.of(scheme).route or scheme}/{encode(rest) if scheme in _LITERAL else rest}"


def split_secret(target: str) -> tuple[str, str]:
    """A request target may begin with /~SECRET. This gives that step, or "", and the route that follows."""
    if not target.startswith(("/~", "/%7E", "/%7e")):
        return "", target
    step, _, route = target[1:].partition("/")
    return f"/{step}", f"/{route}"


def from_route(target: str) -> str:
    """The normalized URL that a request target stands for."""
    target = split_secret(target)[1]
    scheme, _, rest = target.removeprefix("/").partition("/")
    if scheme in _LITERAL:
        rest = decode(rest.partition("?")[0])
    elif scheme in WEB:
        # Some clients escape the colon before a port, since to them it is part of a path.
        _, authority, path = split("://" + rest)
        userinfo, at, host = authority.rpartition("@")
        rest = userinfo + at + unquote(host) + path
    elif not NAME.fullmatch(scheme):
        raise Invalid(
            f"'{redact(target)}' is no route. Expected /http/HOST/PATH, /https/HOST/PATH, /s3/BUCKET/KEY "
            "or /SOURCE/PATH."
        )
    return normalize(f"{scheme}://{rest}")


def encode(key: str) -> str:
    """A literal key as part of a URL's path."""
    return quote(key, safe="/:@=,")


def decode(text: str) -> str:
    """A percent-encoded key as the literal one."""
    try:
        return unquote(text, errors="strict")
    except UnicodeError:
        raise Invalid(f"'{redact(text)}' is not percent-encoded UTF-8") from None


def climbs(path: str) -> bool:
    """Whether any server could read a `..` step in this path, however often it decodes it."""
    for _ in range(4):
        if any(step.partition(";")[0].strip() == ".." for step in re.split(r"[/\\]", path)):
            return True
        if (decoded := unquote(path)) == path:
            return False
        path = decoded
    return True


def is_under(url: str, prefix: str) -> bool:
    """Whether a normalized URL lies at or below a normalized prefix, comparing whole path steps."""
    if not url.startswith(prefix):
        return False
    rest = url[len(prefix) :]
    literal = url.partition("://")[0] in _LITERAL
    if not (prefix.endswith("/") or not rest or rest[0] in ("/" if literal else "/?")):
        return False
    return not climbs(rest if literal else rest.partition("?")[0])
