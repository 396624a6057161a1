"""What `--data` names: prefixes, and single files in buckets, where a checkpoint may lie beside them. No I/O."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field

from rangefetch import schemes, urls
from rangefetch.corpus import locations

_STORES = {"s3": "S3", "gs": "GCS", "hf": "hub", "az": "Azure", "abfs": "Azure", "abfss": "Azure"}
_MOST_FOLDERS = 32  # Of one web server or repository. Beyond that, the folder that holds them all stands for them.


def is_prefix(text: str) -> bool:
    """Whether an argument is taken as it is, without a request. A key with no extension may be a folder's name."""
    if not locations.is_remote(text) or any(mark in text for mark in ("*", "?", "[", "{", "::")):
        return False
    url = urls.normalize(text)
    name = locations.base_name(url)
    is_repository = url.startswith("hf://") and url.count("/") <= 3 + url.startswith("hf://datasets/")
    has_keys = schemes.of(url).buckets and "." not in name and not name.endswith("SUMS")
    return locations.is_folder_url(url) or is_repository or has_keys


@dataclass
class Data:
    prefixes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)
    """The schemes and the names of sources that its URLs begin with."""

    def add_prefix(self, url: str) -> None:
        self.kinds.add(url.partition("://")[0])
        self.prefixes.append(url)

    def add_files(self, found: Iterable[str]) -> None:
        folders: dict[str, set[str]] = {}
        for url in filter(locations.is_remote, found):
            self.kinds.add(kind := url.partition("://")[0])
            if schemes.of(kind).buckets:
                self.files.append(url)
            else:
                path = urls.split(locations.folder_of(url))[2]
                folders.setdefault(urls.origin_of(url), set()).add(path)
        for origin, paths in folders.items():
            if len(paths) > _MOST_FOLDERS and not origin.startswith("hf://"):
                paths = {posixpath.commonpath(list(paths)).rstrip("/") + "/"}
            for path in sorted(paths):
                self.add_prefix(origin + path)

    @property
    def stores(self) -> set[str]:
        """As `store_settings` names them."""
        return {_STORES[kind] for kind in self.kinds & _STORES.keys()}
