"""Files whose contents `check` does not know, but which say where they end: compressed ones, Parquet, safetensors."""

import json
from collections.abc import Callable
from functools import partial

from rangefetch import sniff
from rangefetch.check.file import CheckedFile, Damaged, Options
from rangefetch.check.format import Format
from rangefetch.check.unpack import CODECS, unpack
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.format import Claim
from rangefetch.errors import Invalid
from rangefetch.parsers import parquet

_CODECS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bzip2", "xz": "xz"}
_PARQUET, _ENCRYPTED_PARQUET = b"PAR1", b"PARE"
_MOST_METADATA = 16 << 20


def _codec(file: CheckedFile) -> str | None:
    return sniff.compression(file.head) or _CODECS.get(file.name.rpartition(".")[2])


def _check_compressed(file: CheckedFile) -> None:
    file.format = codec = _codec(file) or ""
    for _ in unpack(codec, file.stream()):
        pass


def _check_parquet(file: CheckedFile) -> None:
    file.format = "Parquet"
    if (magic := file.head[:4]) not in (_PARQUET, _ENCRYPTED_PARQUET):
        raise Damaged("bad-header", "byte 0", "the mark PAR1", "other bytes")
    if file.size < 12 or (tail := file.read(file.size - 8, 8))[4:] != magic:
        raise Damaged("truncated", f"byte {file.size:,}", "a footer that ends with PAR1", "the end of the file")
    if (start := file.size - 8 - (length := int.from_bytes(tail[:4], "little"))) < len(magic):
        raise Damaged("truncated", "its footer", f"a file of over {length:,} bytes", file.size)
    if magic == _ENCRYPTED_PARQUET or length > _MOST_METADATA:
        return _too_much_metadata(file)
    try:
        file.sample_count, end = parquet.read_footer(file.read(start, length))
    except Invalid as error:
        raise Damaged("bad-header", f"byte {start:,}", "a Parquet footer", f"that {error}") from None
    if end > start:
        raise Damaged("truncated", "", f"columns up to byte {end:,}, as its footer says", f"the footer at {start:,}")
    return None


def _check_safetensors(file: CheckedFile) -> None:
    file.format = "safetensors"
    if (end := 8 + int.from_bytes(file.head[:8], "little")) <= file.size:
        if end > _MOST_METADATA:
            return _too_much_metadata(file)
        try:
            tensors = json.loads(file.read(8, end - 8))
            tensors.pop("__metadata__", None)
            end += max((int(tensor["data_offsets"][1]) for tensor in tensors.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise Damaged("bad-header", "byte 8", "a JSON object of tensors", "other bytes") from None
    if end != file.size:
        code = "truncated" if end > file.size else "data-after-end"
        raise Damaged(code, "", f"{min(end, 1 << 64):,} bytes, as its header says", file.size)
    return None


def _too_much_metadata(file: CheckedFile) -> None:
    file.unchecked("plain metadata of up to 16 MiB", "more, or encrypted metadata", "Its length was not compared.")


def _without_tokens(check: Callable[[CheckedFile], None], file: CheckedFile) -> None:
    check(file)
    if file.options.scans_samples and not file.findings:
        file.unchecked("tokens that check can read", file.format, "It is whole, but no token was scanned.")


def _reads_little(shard: Shard, _: Options) -> bool:
    name = shard.given_name or locations.base_name(shard.location)
    return shard.facts is None and name.lower().endswith((".parquet", ".safetensors"))


COMPRESSED = Format(
    claim=lambda file: Claim.GUESS if _codec(file) in CODECS else Claim.NONE,
    check=partial(_without_tokens, _check_compressed),
    checks="decompression to its end",
)
PARQUET = Format(
    claim=lambda file: Claim.NAME if file.name.endswith(".parquet") or file.head[:4] == _PARQUET else Claim.NONE,
    check=partial(_without_tokens, _check_parquet),
    checks="length by its footer",
    reads_little=_reads_little,
)
SAFETENSORS = Format(
    claim=lambda file: Claim.NAME if file.name.endswith(".safetensors") else Claim.NONE,
    check=partial(_without_tokens, _check_safetensors),
    checks="length by its header",
)
