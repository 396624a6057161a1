"""A run, as the routes and the access rules know it. No I/O."""

from bisect import bisect_left
from dataclasses import dataclass, field

from rangefetch import schemes, urls
from rangefetch.engine.run_versions import RunVersions
from rangefetch.errors import printable
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores import hub_urls
from rangefetch.origin.target import Target
from rangefetch.protocol.lock import Listings
from rangefetch.protocol.runs import RunOrder, file_number, unpack_files


class RunData:
    """What `--data` and `--allow` name. A repository of the hub counts as a whole, since its clients read its card."""

    def __init__(self, order: RunOrder, resolver: TargetResolver) -> None:
        self.restricted = order["restricted"]
        self.kinds = frozenset(order["kinds"])
        if unknown := [kind for kind in self.kinds if not schemes.of(kind).name and kind not in resolver.sources]:
            raise ValueError(f"{printable(unknown[0])}:// is neither a source nor one of {schemes.in_words()}")
        self._files = unpack_files(order["files"])
        prefixes = {resolver.expand(one) if schemes.of(one).name else one for one in order["prefixes"]}
        hub = resolver.expand("hf://")
        files = filter(None, (hub_urls.file_of(one.removeprefix(hub)) for one in prefixes if one.startswith(hub)))
        self.prefixes = (*prefixes, *{hub + str(file.on_main()._replace(path="")) for file in files})

    def __contains__(self, target: Target) -> bool:
        if any(urls.is_under(url, prefix) for url in {target.url, target.public_url} for prefix in self.prefixes):
            return True
        at = bisect_left(self._files, number := file_number(target.url))
        return at < len(self._files) and self._files[at] == number


@dataclass(eq=False)
class Run:
    name: str
    data: RunData
    versions: RunVersions
    secret: str
    is_ours: bool
    """Whether its user is the daemon's. Another user's requests are never passed on to a store."""
    listings: Listings | None
    """Those of the run that wrote its lock, if a run did."""
    url: str = ""
    """That of its TCP listener, if it has one."""
    needs_secret: bool = False
    """Whether this system cannot tell who connects to that listener."""
    examples: dict[str, str] = field(default_factory=dict)
    """As in `RunUpdate`."""
