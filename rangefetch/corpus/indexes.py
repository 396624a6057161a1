"""The shards that each kind of index or config names."""

import dataclasses
import functools
import glob
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from rangefetch.corpus import locations
from rangefetch.corpus.shards import MAX_SHARDS, LevanterPart, OlmoMask, OlmoTokens, Shard, WidsShard
from rangefetch.corpus.store import Store
from rangefetch.errors import Denied, Invalid, printable
from rangefetch.formats import levanter, litdata, mds, olmo, wids
from rangefetch.formats.interpolation import Resolver


def wids_shards(document: dict[str, Any], location: str, load: Callable[[str], object]) -> Iterator[Shard]:
    """`load` parses each index that this one refers to."""
    remote = location if locations.is_remote(location) else ""

    def fetch(reference: str) -> bytes:
        return json.dumps(load(locations.locate(reference, remote))).encode()

    for entry in wids.parse_index(json.dumps(document).encode(), location, fetch).shards:
        digests = (("md5", entry.md5sum),) if entry.md5sum else ()
        facts = WidsShard(entry.nsamples, entry.url)
        yield Shard(locations.locate(entry.url, remote), entry.filesize, digests, facts, location)


def mds_shards(document: dict[str, Any], location: str) -> Iterator[Shard]:
    folder = locations.folder_of(location)
    for entry in mds.parse_index(document):
        forms = [entry] if entry.packed is None else [entry, dataclasses.replace(entry, packed=None)]
        shards = []
        for form in forms:
            file = form.packed or form.raw
            shards.append(Shard(locations.inside(folder, file.name), file.size, file.digests, form, location))
        # Streaming unpacks a local copy in place, and then keeps the packed file only if asked to.
        present = [shard for shard in shards if not shard.remote and os.path.exists(shard.location)]
        yield from present or shards[:1]


def litdata_shards(document: dict[str, Any], location: str) -> Iterator[Shard]:
    """These have no `size`: what the index's figure means depends on the writer. See `Shard.sizes`."""
    folder = locations.folder_of(location)
    for chunk in litdata.parse_index(document):
        yield Shard(locations.inside(folder, chunk.name), facts=chunk, source=location)


def levanter_shards(ledger: levanter.Ledger, location: str, store: Store) -> Iterator[Shard]:
    """The files that exist. Which ones should exist is written inside them, so that is left to a check."""
    folder = locations.folder_of(location)
    files: list[str] | None = None
    if not locations.is_remote(folder) or folder.startswith("s3://"):
        try:
            files = [file for file in store.walk(folder) if os.path.normpath(file) != os.path.normpath(location)]
        except Denied:
            files = None
    if files is None:
        files = list(_probe_levanter(ledger, folder, store))
    for file in files:
        yield Shard(file, facts=LevanterPart(), source=location)


def _probe_levanter(ledger: levanter.Ledger, folder: str, store: Store) -> Iterator[str]:
    """Where nothing can be listed: the ledger's fields, and each array's files up to the first gap."""
    for part in ledger.finished_shards if ledger.sharded else ("",):
        for field in ledger.field_counts or ("input_ids",):
            for array in levanter.ARRAYS:
                path = "/".join(filter(None, (part, field, array)))
                if not store.exists(metadata := locations.inside(folder, f"{path}/zarr.json")):
                    continue
                yield metadata
                column = "/0" if array == "shapes" else ""
                for number in range(MAX_SHARDS + 1):
                    if not store.exists(file := locations.inside(folder, f"{path}/c/{number}{column}")):
                        break
                    yield file


def olmo_config(root: dict[Any, Any], location: str) -> olmo.Config:
    # A remote config could otherwise copy this machine's variables into a URL of its choosing.
    resolvers = {} if locations.is_remote(location) else _RESOLVERS
    return olmo.parse_config(root, resolvers, functools.partial(locations.locate, named_by=location))


def olmo_shards(config: olmo.Config, location: str) -> Iterator[Shard]:
    length = config.sequence_length
    for data in (config.train, *config.evaluations):
        facts = OlmoTokens(data.dtype, length, config.vocab_size, config.embedding_size)
        yield from (Shard(path, facts=facts, source=location) for path in data.paths)
        for path, mask in zip(data.paths, data.label_masks, strict=False):
            yield Shard(mask, facts=OlmoMask(path, data.item_size, length), source=location)


def _variable(arguments: list[str]) -> str:
    name, *default = arguments
    if name not in os.environ and not default:
        raise Invalid(f"the environment variable {printable(name, 80)} is not set")
    return os.environ[name] if name in os.environ else default[0]


def _glob(patterns: list[str]) -> list[str]:
    paths = []
    for pattern in patterns:
        if "\0" in pattern or not (found := sorted(glob.glob(pattern))):
            raise Invalid(f"no file matches '{locations.show(pattern)}'")
        paths += found
    return paths


def _choose(paths: list[str]) -> str:
    for path in paths:
        if locations.is_remote(path) or os.path.exists(path):
            return path
    raise Invalid(f"none of {printable(', '.join(paths))} exists")


_RESOLVERS: dict[str, Resolver] = {"oc.env": _variable, "path.glob": _glob, "path.choose": _choose}
