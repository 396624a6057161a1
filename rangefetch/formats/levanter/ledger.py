"""The ledger, and the files that it stands for."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rangefetch.check.file import CheckedFile
from rangefetch.check.format import Format
from rangefetch.corpus import Shard, Store, locations
from rangefetch.corpus.format import Claim, Document
from rangefetch.errors import Denied, printable
from rangefetch.formats.levanter.arrays import check_fields
from rangefetch.formats.levanter.zarr import REBUILD
from rangefetch.parsers import braces, fields

_LEDGER = "shard_ledger.json"
_METADATA = ("/offsets/zarr.json", "/data/zarr.json")


@dataclass(frozen=True, slots=True)
class CacheLedger:
    rows: int
    finished: bool
    shard_rows: dict[str, int]
    finished_shards: tuple[str, ...]
    field_counts: dict[str, int]
    sharded: bool
    """Whether each shard stayed a cache of its own, in the folder of its name."""
    shard_field_counts: dict[str, dict[str, int]]
    found_fields: tuple[str, ...] = ()
    """The fields that have files, since older ledgers name none."""


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """A file that is checked through its ledger."""


def _read(document: Document) -> None:
    """Lists the files that exist. Which ones should exist is written inside them, so that is left to the check."""
    ledger, location = _parse(document.json), document.location
    folder, files = locations.folder_of(location), None
    if document.store.can_list(folder):
        with contextlib.suppress(Denied):
            files = [
                one for one in document.store.data_files(folder) if os.path.normpath(one) != os.path.normpath(location)
            ]
    if files is None:
        files = list(_probe(ledger, folder, document.store))
    shards = [Shard(one, facts=ArrayFile(), source=location) for one in files]
    document.add_as_index(shards, replace(ledger, found_fields=_fields(location, files)))


def _parse(document: dict[str, Any]) -> CacheLedger:
    def counts(value: object, place: str) -> dict[str, int]:
        named = fields.table(value or {}, place)
        return {name: fields.count(count, f"{place}.{printable(name, 60)}") for name, count in named.items()}

    sharded = document.get("layout") == "sharded"
    finished_shards = fields.items(document.get("finished_shards") or [], "finished_shards")
    by_shard = fields.table(document.get("field_counts_by_shard") or {}, "field_counts_by_shard")
    ledger = CacheLedger(
        fields.count(document.get("total_num_rows"), "total_num_rows"),
        fields.flag(document.get("is_finished", False), "is_finished"),
        counts(document.get("shard_rows"), "shard_rows"),
        tuple(fields.file_name(name, "finished_shards") if sharded else str(name) for name in finished_shards),
        counts(document.get("field_counts"), "field_counts"),
        sharded,
        {name: counts(value, "field_counts_by_shard") for name, value in by_shard.items()},
    )
    for named in (ledger.field_counts, *ledger.shard_field_counts.values()):
        for name in filter(None, named):
            fields.file_name(name, "a key of field_counts")
    return ledger


def _probe(ledger: CacheLedger, folder: str, store: Store) -> Iterator[str]:
    """For a folder that cannot be listed: each array's files, up to the first gap."""
    for part in ledger.finished_shards if ledger.sharded else ("",):
        for field in ledger.field_counts or ("input_ids",):
            for array in ("offsets", "data", "shapes"):
                path = "/".join(filter(None, (part, field, array)))
                if not store.has_optional(metadata := locations.inside(folder, f"{path}/zarr.json")):
                    continue
                yield metadata
                column = "/0" if array == "shapes" else ""
                for number in range(braces.MAX_NAMES + 1):
                    if not store.has_optional(file := locations.inside(folder, f"{path}/c/{number}{column}")):
                        break
                    yield file


def _fields(ledger: str, files: list[str]) -> tuple[str, ...]:
    """Leaves out a folder with a ledger of its own, which the builder left behind."""
    depth = len(locations.steps(ledger)) - 1
    names = ["/" + "/".join(locations.steps(file)[depth:]) for file in files]
    others = ("/___temp/", *(name.removesuffix(_LEDGER) for name in names if name.endswith("/" + _LEDGER)))
    found = (name for name in names if name.endswith(_METADATA) and not name.startswith(others))
    return tuple(sorted({os.path.dirname(os.path.dirname(name)).strip("/") for name in found}))


def _check_unlisted(file: CheckedFile) -> None:
    file.format = "Levanter"
    advice = f"Check the folder that holds the ledger. If none does, the build never finished. {REBUILD}"
    file.error("unfinished", "", f"a {_LEDGER} that describes this array", "none", advice)


def _check(file: CheckedFile, ledger: CacheLedger | ArrayFile) -> None:
    file.format = "Levanter"
    if isinstance(ledger, ArrayFile):
        return None
    file.sample_count = ledger.rows
    if not ledger.finished:
        advice = "The build is still running, or it died. Let it finish, or build the cache again."
        file.error("unfinished", "is_finished", "true", "false", advice)
    elif unfinished := sorted(set(ledger.shard_rows) - set(ledger.finished_shards)):
        found = f"{len(unfinished):,} missing, such as '{unfinished[0]}'"
        file.warn("unfinished", "finished_shards", "every shard of shard_rows", found, REBUILD)
    if (rows := sum(ledger.shard_rows.values())) != ledger.rows:
        file.error("wrong-count", "shard_rows", f"a sum of {ledger.rows:,}, as total_num_rows says", rows, REBUILD)
    if importlib.util.find_spec("tensorstore") is None:
        advice = "Only the ledger was checked. For its arrays: pip install tensorstore."
        return file.unchecked("tensorstore, to read its arrays", "that it is not installed", advice)
    if not ledger.sharded:
        return check_fields(file, "", ledger.rows, ledger.field_counts, ledger.found_fields)
    for part in ledger.finished_shards:
        if rows := ledger.shard_rows.get(part, 0):
            check_fields(file, part + "/", rows, ledger.shard_field_counts.get(part, {}), ledger.field_counts)
    return None


FORMAT = Format(
    checks="counts, offsets and chunks",
    reads_little=lambda shard, options: isinstance(shard.facts, CacheLedger | ArrayFile) and options.vocab_size is None,
    index_name=_LEDGER,
    json_keys=r'"(total_num_rows|shard_rows|finished_shards)"\s*:',
    recognise_json=lambda root, name: "total_num_rows" in root or name == _LEDGER,
    read=_read,
    check_listed={CacheLedger: _check, ArrayFile: _check},
    claim=lambda file: Claim.CONTENT if file.shard.location.endswith(_METADATA[0]) else Claim.NONE,
    check=_check_unlisted,
)
