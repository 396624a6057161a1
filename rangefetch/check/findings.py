"""What a check reports. Every text here is already safe to print."""

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rangefetch.corpus.locations import show
from rangefetch.errors import Error, printable

JSON_FORMAT = 1

REPLACE = "Upload or write the file again, or leave it out of the corpus."


def cause(error: Error, location: str) -> str:
    """The error's message without the name of the file."""
    return str(error).removeprefix(show(location)).lstrip(",: ")


class Severity(enum.StrEnum):
    ERROR = "error"
    WARNING = "warning"
    UNCHECKED = "unchecked"
    REPAIRED = "repaired"


@dataclass(frozen=True, slots=True)
class Finding:
    severity: Severity
    code: str
    file: str
    place: str
    """Where in the file; empty for all of it."""
    expected: str
    found: str
    advice: str

    @classmethod
    def bad_index(cls, location: str, error: Error) -> "Finding":
        found = printable(cause(error, location), 600)
        advice = "Restore the index, or write it again. None of its shards was checked."
        return cls(Severity.ERROR, "bad-index", show(location), "", "a usable index", found, advice)

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}" if self.place else self.file

    def __str__(self) -> str:
        return f"{self.where}: expected {self.expected}, found {self.found.rstrip('.')}. {self.advice}"


@dataclass(frozen=True, slots=True)
class FileReport:
    file: str
    format: str
    checks: tuple[str, ...]
    samples: int | None
    tokens: int | None


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...] = ()
    files: int = 0
    sound: int = 0
    """The files that were understood, and in which nothing was an error or went unchecked."""
    size: int = 0
    tokens: int = 0
    """How many were compared with the vocabulary."""
    formats: Mapping[str, int] = field(default_factory=dict)
    checked: tuple[FileReport, ...] = ()
    skipped: int = 0
    """The files that a sample left out."""
    strict: bool = False

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)

    @property
    def ok(self) -> bool:
        doubts = self.skipped or self.count(Severity.WARNING) or self.count(Severity.UNCHECKED)
        return not (self.count(Severity.ERROR) or (self.strict and doubts))

    @property
    def samples_counted(self) -> int:
        return sum(file.samples or 0 for file in self.checked)

    @property
    def tokens_counted(self) -> int:
        return sum(file.tokens or 0 for file in self.checked)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": JSON_FORMAT,
            "ok": self.ok,
            "files": self.files,
            "sound": self.sound,
            "bytes": self.size,
            "tokens_scanned": self.tokens,
            "skipped": self.skipped,
            "samples": self.samples_counted,
            "tokens": self.tokens_counted,
            "formats": dict(self.formats),
            "checked": [dataclasses.asdict(file) for file in self.checked],
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
        }
