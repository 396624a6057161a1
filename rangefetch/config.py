"""The daemon's settings. One table defines each as a flag, a RANGEFETCH_* variable and a key of the config file.

A flag beats a variable, which beats the file. Nothing here does I/O, but for a look at the cache's folders.
"""

import contextlib
import difflib
import ipaddress
import itertools
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from rangefetch import schemes, sources, urls
from rangefetch.errors import Invalid, printable
from rangefetch.protocol import sockets
from rangefetch.sources import Source
from rangefetch.units import parse_duration, parse_size

_MAX_WORKERS = 128
_MAX_DISKS = 32
_LEAST_BARE_SIZE = 1024 * 1024
_NOT_A_TOKEN = re.compile(r"\s#|:$|^tokens?$", re.IGNORECASE)
_IN_FILE = "the config file"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def is_named_in(self, text: str) -> bool:
        """Whether the text has this address of this machine, under any of the machine's names for itself."""
        return re.search(rf"(?<![\w-]){self._pattern}", text, re.IGNORECASE) is not None

    def replaced_in(self, text: str, other: str) -> str:
        """The text, with another address in each plain http URL that has this one."""
        return re.sub(rf"(http://(?:[^/@\s]*@)?){self._pattern}", rf"\g<1>{other}", text, flags=re.IGNORECASE)

    @property
    def _pattern(self) -> str:
        hosts = rf"{re.escape(str(self).rpartition(':')[0])}|localhost\.?|127(?:\.[0-9]+){{3}}|0\.0\.0\.0|\[::1?\]"
        return rf"(?:{hosts}):{self.port}(?![0-9])"


class Floor(NamedTuple):
    """The free space to leave: a number of bytes, or a share of the disk."""

    size: int = 0
    share: float = 0.0
    is_default: bool = False
    """The default is adapted to quotas and to pins. A floor that was asked for is kept as it is."""

    def of(self, disk_size: int) -> int:
        return self.size or int(self.share * disk_size)


@dataclass(frozen=True)
class Settings:
    socket: str
    listen: Address | None
    cache_dirs: tuple[Path, ...]
    max_size: int
    min_free: Floor
    deadline: float
    revalidate: float
    log_format: str
    workers: int | None = None
    """None leaves the number to the daemon, which looks at the machine."""
    sources: tuple[Source, ...] = field(default=(), repr=False)
    allow: tuple[str, ...] = ()
    parent: str | None = field(default=None, repr=False)
    tokens: tuple[str, ...] = field(default=(), repr=False)
    """Each is accepted, and the first is sent."""
    token_file: Path | None = None
    open_reads: bool = False
    group: str | None = None
    ca_file: Path | None = None
    tls_listen: Address | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    metrics_listen: Address | None = None
    offline: bool = False
    locked: Path | None = None
    given_by: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each setting that is not a default, its flag, its variable or its file."""


def parse_address(text: str) -> Address | None:
    if text.lower() in ("off", "none", "no", "false"):
        return None
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536) or "/" in host:
        raise Invalid(f"'{urls.redact(text)}' is not of the form HOST:PORT")
    return Address(host.strip("[]").lower() or "127.0.0.1", int(port))


def _size(text: str) -> int:
    return parse_size(text, least_bare=_LEAST_BARE_SIZE)


def _floor(text: str) -> Floor:
    if not text.endswith("%"):
        return Floor(size=_size(text))
    try:
        if 0 <= (percent := float(text[:-1])) <= 100:
            return Floor(share=percent / 100)
    except ValueError:
        pass
    raise Invalid(f"'{printable(text)}' is not a percentage from 0% to 100%")


def _deadline(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise Invalid("it must be more than 0")
    return seconds


def _workers(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 4 and int(text) <= _MAX_WORKERS):
        raise Invalid(f"'{printable(text)}' is not a whole number from 0 to {_MAX_WORKERS}")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise Invalid(f"'{printable(text)}' is neither true nor false")
    return text.lower() in ("true", "yes", "on", "1")


def _log_format(text: str) -> str:
    if text.lower() not in ("text", "json"):
        raise Invalid(f"'{printable(text)}' is neither text nor json")
    return text.lower()


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _folders(text: str) -> tuple[Path, ...]:
    """Commas separate them, unless the whole text names a folder."""
    if "," not in text or os.path.isdir(_path(text)):
        return (_path(text),)
    if not all(names := [name.strip() for name in text.split(",")]):
        raise Invalid(f"'{printable(text)}' has an empty name")
    return tuple(map(_path, names))


def parse_token(text: str) -> str:
    if not text or not text.isascii() or not text.isprintable():
        raise Invalid("a token is one line of printable ASCII")
    return text


def parse_tokens(text: str) -> tuple[str, ...]:
    """One on each line. A file's only line may be a token that begins with #, but not with "# "."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if len(lines) == 1 and lines[0][1].split()[0].strip("#"):
        return (parse_token(lines[0][1]),)
    tokens = []
    for number, line in lines:
        if not line.startswith("#"):
            if _NOT_A_TOKEN.search(line):  # Whatever is taken for a token lets its holder in.
                raise Invalid(f"line {number} has a title or a remark. Put that on a line of its own, after a #")
            tokens.append(_parse(f"line {number}", parse_token, line))
    if not tokens:
        raise Invalid("it has no token")
    return tuple(tokens)


def _prefix(text: str) -> str:
    text = text.strip().removesuffix("*")
    if text.lower() in (f"{name}://" for name in schemes.PUBLIC):
        return text.lower()
    url = urls.normalize(text)
    if urls.split(url)[0] not in schemes.PUBLIC or urls.has_secrets(url):
        raise Invalid(f"'{urls.redact(url)}' is not an {schemes.in_words()} prefix without userinfo or query")
    return url


class Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str
    help: str
    default: str | None = None
    repeats: bool = False
    """Whether it may be given several times, or as a list. `parse` then gives a tuple."""


OPTIONS = {
    "socket": Option(sockets.socket_path, "PATH", "The Unix socket. [default: /tmp/rangefetch-UID/daemon.sock]"),
    "listen": Option(parse_address, "HOST:PORT", "The TCP listener. Port 0 picks one.", "127.0.0.1:7460"),
    "cache_dir": Option(
        _folders,
        "DIR",
        "A cache folder. Give one for each disk. [default: ~/.cache/rangefetch, or a local disk if home is shared]",
        repeats=True,
    ),
    "max_size": Option(_size, "SIZE", "The most that the cache may hold.", "200GiB"),
    "min_free": Option(_floor, "SIZE|N%", "Free space to leave on each cache disk, or under its quota.", "5%"),
    "deadline": Option(_deadline, "TIME", "A read fails after this long without progress.", "10m"),
    "revalidate": Option(
        parse_duration, "TIME", "After this long, ask the origin whether a cached object has changed.", "5m"
    ),
    "workers": Option(_workers, "N", "Processes that serve and fetch. [default: half the usable CPUs, up to 32]"),
    "parent": Option(sources.web_base, "URL", "Fetch through another daemon, or through a router in front of several."),
    "token_file": Option(
        _path, "FILE", "The tokens for TCP and the parent, one on each line. Or set RANGEFETCH_TOKEN."
    ),
    "open_reads": Option(_switch, "", "Let other users and hosts read over TCP without the token."),
    "group": Option(str, "NAME", "Let this group use the socket and loopback TCP, and read the cache."),
    "ca_file": Option(_path, "FILE", "More certificate authorities to trust, as PEM."),
    "tls_listen": Option(parse_address, "HOST:PORT", "A TLS listener, with --tls-cert and --tls-key."),
    "tls_cert": Option(_path, "FILE", "The TLS listener's certificate chain, as PEM."),
    "tls_key": Option(_path, "FILE", "The TLS listener's private key, as PEM."),
    "metrics_listen": Option(parse_address, "HOST:PORT", "A listener that serves only metrics and probes, to anybody."),
    "offline": Option(_switch, "", "Make no request to any origin. A read that is not cached fails at once."),
    "locked": Option(_path, "FILE", "Serve the files in this lock at their locked versions, or fail."),
    "log_format": Option(_log_format, "text|json", "How to write log lines.", "text"),
}
# The token has no flag, because command lines are visible to every user.
_SCALARS = OPTIONS | {"token": Option(parse_token, "", "")}


def parse_file(text: str) -> dict[str, Any]:
    """The settings in a config file's text, under their proper names."""
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"not valid TOML: {printable(str(error))}") from None
    known = [*_SCALARS, "allow", "sources"]
    values = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        name = "sources" if name == "source" else name
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise Invalid(f"there is no setting called '{printable(key)}'.{hint}")
        if name in values:
            raise Invalid(f"{name} is set twice")
        values[name] = value
    return values


def build(flags: Mapping[str, Any], environ: Mapping[str, str], file: Mapping[str, Any]) -> Settings:
    """`flags` has text for each flag that was given, and sequences for those that repeat."""
    defaults = {"socket": sockets.default_socket()}
    values: dict[str, Any] = {}
    given_by: dict[str, str] = {}
    for name, option in _SCALARS.items():
        variable = f"RANGEFETCH_{name.upper()}"
        for place, value in (
            (f"--{name.replace('_', '-')}", flags.get(name) or None if option.repeats else flags.get(name)),
            (variable, environ.get(variable, "").strip() or None),
            (_IN_FILE, file.get(name)),
            ("", defaults.get(name, option.default)),
        ):
            if value is not None:
                label = f"{name} in {place}" if place == _IN_FILE else place or name
                each = value if option.repeats and value and isinstance(value, list | tuple) else [value]
                parsed = [_parse(label, option.parse, one) for one in each]
                values[name], given_by[name] = sum(parsed, ()) if option.repeats else parsed[0], place
                break
    values["min_free"] = values["min_free"]._replace(is_default=not given_by["min_free"])
    if "cache_dir" not in values:
        values["cache_dir"], given_by["cache_dir"] = (_usual_cache(),), ""
    values["cache_dirs"], given_by["cache_dirs"] = values.pop("cache_dir"), given_by.pop("cache_dir")
    if "token" in values:
        values["tokens"], given_by["tokens"] = (values.pop("token"),), given_by.pop("token")
    for place, allow in (
        ("--allow", flags.get("allow")),
        ("RANGEFETCH_ALLOW", _items(environ, "RANGEFETCH_ALLOW")),
        (_IN_FILE, file.get("allow")),
    ):
        if allow or (place == _IN_FILE and allow is not None):
            prefixes = allow if isinstance(allow, list | tuple) else [allow]
            values["allow"], given_by["allow"] = tuple(_parse("allow", _prefix, one) for one in prefixes), place
            break
    tables: dict[str, Any] = {}
    for place, found in _source_tables(flags, environ, file):
        # A source is replaced whole, so that the file's credentials never follow a flag to another host.
        tables |= found
        given_by |= {f"sources.{name}": place for name in found}
    values["sources"] = sources.from_tables(tables)
    values["given_by"] = {name: place for name, place in given_by.items() if place}
    settings = Settings(**values)
    _check(settings)
    return settings


def _usual_cache() -> Path:
    with contextlib.suppress(RuntimeError):
        if os.path.isabs(folder := platformdirs.user_cache_dir("rangefetch")):
            return _path(folder)
    raise Invalid("you have no home folder for the cache. Name another with RANGEFETCH_CACHE_DIR, or set HOME.")


def _parse(label: str, parse: Callable[[str], Any], value: Any) -> Any:
    try:
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise Invalid("expected one value")
        return parse(str(value).strip())
    except Invalid as error:
        raise Invalid(f"{label}: {error}") from None


def _items(environ: Mapping[str, str], variable: str) -> list[str]:
    return environ.get(variable, "").replace(",", " ").split()


def _source_tables(
    flags: Mapping[str, Any], environ: Mapping[str, str], file: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    tables = file.get("sources", {})
    if isinstance(tables, list) and all(isinstance(item, str) for item in tables):
        tables = sources.from_flags(tables)
    if not isinstance(tables, dict):
        raise Invalid("sources in the config file: write each one as a [sources.NAME] table")
    yield _IN_FILE, tables
    yield "RANGEFETCH_SOURCE", sources.from_flags(_items(environ, "RANGEFETCH_SOURCE"))
    yield "--source", sources.from_flags(flags.get("source", ()))


def _check_folders(folders: Sequence[Path]) -> None:
    if len(folders) > _MAX_DISKS:
        raise Invalid(f"--cache-dir names {len(folders)} folders, and the most is {_MAX_DISKS}")
    for one, other in itertools.permutations(folders, 2):
        real, outer = Path(os.path.realpath(one)), Path(os.path.realpath(other))
        if real.is_relative_to(outer):
            relation = "is the same folder as" if real == outer else "is inside"
            raise Invalid(f"--cache-dir: {one} {relation} {other}. Name one folder on each disk.")


def _check(settings: Settings) -> None:
    _check_folders(settings.cache_dirs)
    if len({bool(settings.tls_listen), bool(settings.tls_cert), bool(settings.tls_key)}) > 1:
        raise Invalid("--tls-listen, --tls-cert and --tls-key go together")
    for address in (settings.listen, settings.tls_listen):
        if address is not None:
            check_exposure(settings, address)


def check_exposure(settings: Settings, address: Address) -> None:
    """Refuse a data listener that would lend the daemon to a whole network."""
    if address.is_loopback:
        return
    if not (settings.allow or settings.sources):
        raise Invalid(f"other hosts can reach {address}: say what they may read with --allow or --source")
    if not (settings.tokens or settings.token_file or settings.open_reads):
        raise Invalid(
            f"other hosts can reach {address}: set a token with RANGEFETCH_TOKEN or --token-file, "
            "or waive it for reads with --open-reads"
        )
