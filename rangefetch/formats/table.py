"""The formats that `read_corpus` and `check_corpus` are given."""

from rangefetch.formats import containers, litdata, mds, megatron, megatron_blend, tars, tokens
from rangefetch.formats.levanter import ledger
from rangefetch.formats.olmo import config, mix
from rangefetch.formats.wids import shards

FORMATS = (
    config.FORMAT,
    mix.FORMAT,
    shards.FORMAT,
    mds.FORMAT,
    litdata.FORMAT,
    ledger.FORMAT,
    tars.FORMAT,
    megatron.FORMAT,
    megatron_blend.FORMAT,
    tokens.FORMAT,
    containers.COMPRESSED,
    containers.PARQUET,
    containers.SAFETENSORS,
)
