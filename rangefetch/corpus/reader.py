"""The CORPUS arguments of prefetch, get and check.

An argument is expanded to locations. One that is named on its own is identified by its first page. The members of
a pattern, a folder or a list count as data unless their names suggest otherwise, so that they cost no request.
"""

import contextlib
import itertools
import os
import stat
import sys
from collections.abc import Mapping, Sequence

from rangefetch import urls
from rangefetch.corpus import globs, locations
from rangefetch.corpus.builder import require_room
from rangefetch.corpus.documents import BadIndex, Documents
from rangefetch.corpus.first_page import named_as_a_list, named_as_data
from rangefetch.corpus.format import DocumentFormat
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import Store
from rangefetch.corpus.text import EMPTY
from rangefetch.errors import Denied, Error, Invalid
from rangefetch.parsers import braces

_FEW = 64
"""Among more files than this, which a shell may have expanded, a data file's name is trusted, to save a request."""
_DOCUMENT_NAMES = (".json", ".yaml", ".yml", ".txt")


def read_corpus(
    arguments: Sequence[str],
    store: Store,
    formats: Sequence[DocumentFormat],
    on_bad_index: BadIndex | None = None,
    **options: str | None,
) -> Corpus:
    """Raises Invalid, naming the file and the line or key, for whatever cannot be understood.

    A shard that is missing is no error here. With `on_bad_index`, nor is a damaged index: its location and
    the error go there, and the rest is read. `options` are for the formats.
    """
    return _CorpusReader(store, formats, options, on_bad_index).read(arguments)


class _CorpusReader:
    def __init__(
        self, store: Store, formats: Sequence[DocumentFormat], options: Mapping[str, str | None], bad: BadIndex | None
    ) -> None:
        self._store = store
        self._documents = Documents(store, formats, options, self._entry, bad)
        self._builder = self._documents.builder
        self._schemes = {"", *urls.RESERVED}

    def read(self, arguments: Sequence[str]) -> Corpus:
        named: list[tuple[str, bool]] = []
        for argument in arguments:
            literal = os.path.lexists(argument) or globs.has_literal_braces(argument, self._store)
            names = [argument] if literal else braces.expand(argument.strip(), braces.MAX_NAMES - len(named))
            alone = literal or "{" not in argument
            named += ((locations.locate(name), alone) for name in names)
        self._store.prepare(location for location, _ in named)
        if len(named) == 1:
            _refuse_an_empty_list(named[0][0])
        few = len(named) <= _FEW
        named = [(location, self._may_be_document(location, few, alone)) for location, alone in named]
        self._documents.identify_all([location for location, look in named if look and _is_object(location)])
        for location, look in named:
            if location == "-":
                self._documents.read_stream(sys.stdin.buffer, "standard input")
            else:
                self._add(location, "", look)
        return self._builder.corpus()

    def _may_be_document(self, location: str, few: bool = False, alone: bool = False) -> bool:
        name = locations.base_name(location)
        endings = _DOCUMENT_NAMES if few else self._documents.index_names
        return (alone and (few or not named_as_data(name))) or name.lower().endswith(endings)

    def _entry(self, location: str, source: str) -> None:
        scheme = location.partition("://")[0] if locations.is_remote(location) else ""
        if scheme not in self._schemes:  # Only the daemon can tell a source from a typing error.
            self._schemes.add(scheme)
            self._store.check_source(location)
        self._add(location, source, self._may_be_document(location))

    def _add(self, location: str, source: str, look: bool) -> None:
        remote = locations.is_remote(location)
        if globs.is_glob(location, "*" if source else "*?[", self._store):
            if found := list(globs.matches(location, self._store)):
                return self._members(found, source, few=not source and len(found) <= _FEW)
            if "*" in location:
                raise Invalid(f"no file matches '{locations.show(location)}'")
        if locations.is_folder_url(location) or (not remote and os.path.isdir(location)):
            self._folder(location, source)
        elif not look:
            self._builder.add([Shard(location, source=source)])
        elif not remote and _is_pipe(location):
            with open(location, "rb") as pipe:
                self._documents.read_stream(pipe, locations.show(location))
        elif not source and not named_as_data(location) and self._documents.identify(location) is None:
            self._absent(location)
        elif self._is_marker(location):
            self._folder(location + "/", source)
        elif not self._documents.read(location, named=True):
            if not source and location in self._documents.texts:
                self._builder.unread.append(location)
            self._builder.add([Shard(location, source=source)])
        return None

    def _is_marker(self, location: str) -> bool:
        """Whether it is an empty object with the name of a folder."""
        store = self._store
        with contextlib.suppress(Error):
            if locations.is_remote(location) and store.can_list(location) and not store.size(location):
                return any(store.walk(location + "/"))
        return False

    def _absent(self, location: str) -> None:
        """An argument that is no file may be a folder without its slash."""
        if not locations.is_remote(location):
            raise Invalid(f"'{locations.show(location)}' is neither a URL nor a file that exists")
        try:
            if "." not in locations.base_name(location) or self._store.can_list(location):
                return self._folder(location + "/", "")
        except _EmptyFolder:
            pass
        except Denied:
            if location.count("/") == 2:  # It names a bucket, so it was meant as a folder.
                raise
        return self._builder.add([Shard(location)])

    def _folder(self, folder: str, source: str) -> None:
        try:
            files = self._listing(folder)
        except (Denied, _NoListing) as error:
            # Its index can still be read. Without the right to list, S3 refuses a missing key instead of saying so.
            names = [locations.inside(folder, name) for name in self._documents.index_names if "?" not in folder]
            if not (files := list(itertools.islice(filter(self._store.has_optional, names), 1))):
                if isinstance(error, _NoListing) and names:
                    self._store.exists(names[0])  # Raises if the origin refuses everything.
                raise
        if not files:
            raise _EmptyFolder(f"there is no file under '{locations.show(folder)}'")
        self._builder.folders.append(folder)
        self._members(files, source, few=False)

    def _listing(self, folder: str) -> list[str]:
        if not self._store.can_list(folder):
            raise _NoListing(
                f"'{locations.show(folder)}' has no index.json, and web servers have no listings. "
                "Use a brace range such as {000..127}, or a list."
            )
        files = []
        for file in self._store.data_files(folder):
            files.append(file)
            require_room(len(files))
        return files

    def _members(self, files: list[str], source: str, few: bool) -> None:
        """Indexes come first, since they know more about the other files."""
        named = [file for file in files if self._may_be_document(file, few)]
        self._documents.identify_all(named)
        named.sort(key=lambda file: file.count("/"))  # An index that lists another keeps it from being read.
        read = {file for file in named if file not in self._builder and self._documents.read(file)}
        if few:
            self._builder.unread += (file for file in named if file not in read and file in self._documents.texts)
        rest = (file for file in files if not read or (file not in read and file not in self._builder))
        self._builder.add(Shard(file, source=source) for file in rest)


class _EmptyFolder(Invalid):
    pass


class _NoListing(_EmptyFolder):
    pass


def _refuse_an_empty_list(path: str) -> None:
    """A failed export leaves one, which has no contents to be known by."""
    if named_as_a_list(path) and os.path.isfile(path) and not os.path.getsize(path):
        raise Invalid(f"{locations.show(path)}: {EMPTY}")


def _is_object(location: str) -> bool:
    return locations.is_remote(location) and "*" not in location and not locations.is_folder_url(location)


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False
