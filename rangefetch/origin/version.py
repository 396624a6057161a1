"""What tells one version of an object from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from rangefetch.ranges import PAGE, page_floor

Metadata = tuple[tuple[str, str], ...]


class Validator(NamedTuple):
    etag: str = ""
    modified: str = ""
    identity: str = ""
    """The store's own name for the version, such as a GCS generation. It outranks the ETag, which may be a CDN's."""

    @classmethod
    def of(cls, headers: Mapping[str, str], identity: str = "") -> "Validator":
        return cls(_tag(headers.get("ETag", "")), _short(headers.get("Last-Modified", "").strip()), _tag(identity))

    def __bool__(self) -> bool:
        return bool(self.etag or self.modified or self.identity)

    @property
    def mark(self) -> str:
        return self.identity or self.etag or self.modified

    def __str__(self) -> str:
        if self.identity:
            return f"version {self.identity}"
        if self.etag:
            return f'ETag "{self.etag}"'
        return f"Last-Modified {self.modified}" if self.modified else "no ETag"

    def admits(self, other: "Validator") -> bool:
        """Whether a reply with `other` is of the version that this validator came from."""
        if self.identity and other.identity:
            return self.identity == other.identity
        if self.etag and other.etag:
            return self.etag == other.etag
        if self.modified and other.modified:
            return self.modified == other.modified
        return not self


def _tag(value: str) -> str:
    # CDNs add and drop `W/` and the quotes. A tag is only ever compared, never sent back.
    return _short(value.strip().removeprefix("W/").removeprefix("w/").strip('"'))


def _short(value: str) -> str:
    if len(value) <= 128 and value.isascii() and value.isprintable():
        return value
    return xxhash.xxh3_128_hexdigest(value.encode(errors="backslashreplace"))


def sample_of(data: bytes | bytearray | memoryview) -> str:
    """`Version.sample`, from an object's first bytes."""
    return xxhash.xxh3_64_hexdigest(data[:PAGE])


@dataclass(slots=True)
class Version:
    size: int
    validators: dict[str, Validator] = field(default_factory=dict)
    """One for each replica that has answered, since mirrors do not share ETags. It grows as mirrors are used."""
    sample: str = ""
    """A digest of the first page. It is always known where a validator may not be enough: with none, or mirrors."""
    private: bool = False
    """Whether the daemon's own credentials fetched it."""
    commit: str = ""
    """By which its store can be asked for it later: a commit at which it was seen, a version id or a generation."""
    digests: dict[str, str] | None = None
    """The store's own, by algorithm. None until a reply that would have them has come."""
    encoding: str = ""
    """The Content-Encoding with which its store holds it. It is known once `digests` are."""
    uncompared: frozenset[str] = frozenset()
    """The replicas whose validators are known, but whose bytes have yet to be compared with the version's."""
    distinction: str = ""
    """A digest of bytes in which it differs from an earlier version that had the same labels and first page."""
    metadata: Metadata = ()
    """The headers with which S3 holds it, or a web server's name for it. They may change while the version stays."""

    @property
    def validator(self) -> Validator:
        """That of the replica from which it was learnt."""
        return next(iter(self.validators.values()), Validator())

    @property
    def identity(self) -> str:
        """What its store calls it, such as a generation. Empty if the store has not said."""
        return self.commit or self.validator.identity

    @property
    def fingerprint(self) -> str:
        """Equal on every daemon that learnt this version from the same replica."""
        return self._fingerprint(self.validator.mark or self.sample + self.distinction)

    @property
    def fingerprints(self) -> set[str]:
        """Those that it would have if another replica had answered first, or a reply had lacked its validator."""
        marks = {mark for validator in self.validators.values() for mark in validator if mark}
        marks |= {self.sample} if self.sample or not marks else set()
        return {self._fingerprint(mark + self.distinction) for mark in marks}

    def _fingerprint(self, mark: str) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self.size} {mark}".encode())

    def admits(self, other: "Version") -> bool:
        """Validators decide where both have one from the same replica, and else the first page does."""
        pairs = [(own, other.validators[name]) for name, own in self.validators.items() if name in other.validators]
        if self.size != other.size or not all(own.admits(theirs) for own, theirs in pairs):
            return False
        if other.distinction not in ("", self.distinction):
            return False
        return any(own for own, _ in pairs) or not (self.sample and other.sample) or self.sample == other.sample

    def learn(self, replica: str, validator: Validator, *, compared: bool = False) -> None:
        """Note what was not known of a replica's validator, and whether its bytes have just been compared."""
        if compared:
            self.uncompared -= {replica}
        if not (known := self.validators.get(replica)):
            self.validators[replica] = validator
            if not compared and known != validator:
                self.uncompared |= {replica}
        elif validator.identity and not known.identity:
            self.validators[replica] = known._replace(identity=validator.identity)

    def learn_labels(self, other: "Version") -> None:
        """From a later reply of this version."""
        self.sample, self.metadata = self.sample or other.sample, other.metadata or self.metadata
        for replica, validator in other.validators.items():
            self.learn(replica, validator)

    def learn_digests(self, other: "Version") -> None:
        """From a later reply of this version."""
        if other.digests is not None:
            self.digests, self.encoding = other.digests | (self.digests or {}), other.encoding

    def __str__(self) -> str:
        return f"{self.size} bytes with {self.validator}"

    def to_json(self) -> dict[str, Any]:
        """As version 1 of the cache stores it, and as a parent sends it."""
        validators = {replica: [one.etag, one.modified] for replica, one in self.validators.items()}
        identities = {replica: one.identity for replica, one in self.validators.items() if one.identity}
        data = {"size": self.size, "validators": validators, "sample": self.sample, "private": self.private}
        optional: dict[str, Any] = {"identities": identities, "commit": self.commit, "encoding": self.encoding}
        optional |= {"uncompared": sorted(self.uncompared), "distinction": self.distinction}
        optional["metadata"] = dict(self.metadata)
        data |= {name: value for name, value in optional.items() if value}
        return data if self.digests is None else data | {"digests": self.digests}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Version":
        validators = {
            replica: Validator(etag, modified, data.get("identities", {}).get(replica, ""))
            for replica, (etag, modified) in data["validators"].items()
        }
        optional = data.get("commit", ""), data.get("digests"), data.get("encoding", "")
        later = frozenset(data.get("uncompared", ())), data.get("distinction", "")
        metadata = tuple(data.get("metadata", {}).items())
        return cls(int(data["size"]), validators, data["sample"], data["private"], *optional, *later, metadata)


@dataclass(frozen=True)
class ProbeResult:
    """A version, and some whole pages of it."""

    version: Version
    start: int
    data: bytes
    confirms: bool = False
    """As `Transfer.confirms`."""

    def __post_init__(self) -> None:
        if (end := self.start + len(self.data)) != self.version.size:
            object.__setattr__(self, "data", self.data[: max(page_floor(min(end, self.version.size)) - self.start, 0)])
