"""Random access to the members of a remote tar."""

import posixpath
import warnings
from collections.abc import Iterator

from rangefetch.client.reader import RangeReader
from rangefetch.errors import Invalid, NotFound, printable
from rangefetch.parsers.tar import Defect, Flaw, Kind, Member
from rangefetch.parsers.tar_index import TarIndex
from rangefetch.urls import redact

_MAX_LINKS = 32
_ADVICE = {
    Flaw.COMPRESSED: "Decompress it, or stream it with open().",
    Flaw.BAD_HEADER: "The origin's file is damaged, or is not a tar.",
    Flaw.TRUNCATED: "The origin's file is incomplete.",
    Flaw.NO_END_MARKER: "It may have been cut between two members.",
    Flaw.HALF_END_MARKER: "It may be incomplete.",
    Flaw.DATA_AFTER_END: "If tars were joined, only the first one is read.",
}


def in_words(url: str, defect: Defect) -> str:
    return f"{redact(url)}: {defect}. {_ADVICE[defect.flaw]}"


def report_defect(url: str, defect: Defect | None) -> None:
    """Raise if members are certainly lost, and warn if they may be."""
    if defect is not None:
        if defect.fatal:
            raise Invalid(in_words(url, defect))
        warnings.warn(in_words(url, defect), stacklevel=1)


def check_readable(url: str, member: Member) -> None:
    if member.kind is not Kind.FILE:
        what = {Kind.SPARSE: "sparse, so its bytes are not one range", Kind.DIRECTORY: "a directory"}
        raise Invalid(f"{redact(url)}: member '{printable(member.name)}' is {what.get(member.kind, 'not a file')}")


class Tar:
    """A tar's members by name. Iterating gives the names, in the tar's order."""

    def __init__(self, client: RangeReader, url: str, index: TarIndex) -> None:
        self._client = client
        self._url = url
        self._index = index
        report_defect(url, index.defect)

    def __repr__(self) -> str:
        return f"<rangefetch tar {redact(self._url)} members={len(self)}>"

    def __len__(self) -> int:
        return self._index.member_count

    def __iter__(self) -> Iterator[str]:
        return (member.name for member in self._index.members())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def names(self) -> list[str]:
        """Every member's name, directories and repeats included."""
        return list(self)

    def read(self, name: str) -> bytes:
        """A member's bytes. Of several with one name the last counts, and links are followed."""
        member = self._find(name)
        if member is None:
            raise NotFound(f"{redact(self._url)} has no member '{printable(name)}' among its {len(self)}")
        member = self._follow_links(member)
        check_readable(self._url, member)
        return self._client.read(self._url, member.offset, member.size)

    def _find(self, name: str, before: int | None = None) -> Member | None:
        """`tar -C folder .` puts `./` before every name, which a caller need not know."""
        if not isinstance(name, str):
            raise Invalid(f"a member's name is a string, not {type(name).__name__}")
        other = name[2:] if name.startswith("./") else f"./{name}"
        return self._index.find(name, before) or self._index.find(other, before)

    def _follow_links(self, link: Member) -> Member:
        member = link
        for _ in range(_MAX_LINKS):
            if member.kind is Kind.HARD_LINK:
                target = self._find(member.link, before=member.offset)
            elif member.kind is Kind.SYMBOLIC_LINK:
                target = self._find(posixpath.normpath(posixpath.join(posixpath.dirname(member.name), member.link)))
            else:
                return member
            if target is None:
                raise NotFound(
                    f"{redact(self._url)}: member '{printable(link.name)}' links to "
                    f"'{printable(member.link)}', which is not in the tar"
                )
            member = target
        raise Invalid(f"{redact(self._url)}: member '{printable(link.name)}' is a loop of links")
