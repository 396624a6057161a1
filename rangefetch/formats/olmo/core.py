"""The run that OLMo-core's config.json describes."""

import importlib.util
import os
import random
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from rangefetch.client import notices
from rangefetch.corpus import Store, globs, locations, read_corpus
from rangefetch.corpus.format import DocumentFormat
from rangefetch.corpus.text import parse_json, read_text
from rangefetch.errors import Invalid, printable
from rangefetch.formats.olmo.run import ITEM_SIZES, MAX_CONFIG, TrainingRun, sequences
from rangefetch.leftovers import is_leftover
from rangefetch.parsers import fields

_FIXED_LENGTH = "NumpyFSLDatasetConfig"
_WILDCARDS = {"**/": ".*", "**": ".*", "*": "[^/]*"}


def find_core_run(
    arguments: Sequence[str], store: Store, formats: Sequence[DocumentFormat], mix: dict[str, str | None]
) -> TrainingRun | None:
    """None unless an argument is an OLMo-core config. The other arguments then replace its files."""
    for at, argument in enumerate(arguments):
        if not locations.base_name(argument.strip()).lower().endswith(".json") or "*" in argument:
            continue
        location = locations.locate(argument.strip())
        if store.size(location) > MAX_CONFIG:
            continue
        try:
            root = parse_json(read_text(store, location))
            if isinstance(root, dict) and "dataset" in root and "data_loader" in root:
                return _CoreConfig(root, location, store).run([*arguments[:at], *arguments[at + 1 :]], formats, mix)
        except Invalid as error:
            raise Invalid(f"{locations.show(location)}: {error}") from None
    return None


class _CoreConfig:
    def __init__(self, root: dict[Any, Any], location: str, store: Store) -> None:
        self._dataset = fields.table(root["dataset"], "dataset")
        self._loader = fields.table(root["data_loader"], "data_loader")
        self._tokenizer = fields.table(self._dataset.get("tokenizer") or {}, "dataset.tokenizer")
        self._location, self._store = location, store

    def run(self, others: Sequence[str], formats: Sequence[DocumentFormat], mix: dict[str, str | None]) -> TrainingRun:
        dataset, loader = self._dataset, self._loader
        kind = str(dataset.get("_CLASS_", _FIXED_LENGTH)).rpartition(".")[2]
        if kind == "NumpyDatasetConfig":  # Before each dataset had a class of its own.
            kind = _FIXED_LENGTH if dataset.get("name", "fsl") == "fsl" else str(dataset["name"])
        if dataset.get("source_mixture_config"):
            kind = "a source mixture"
        if kind != _FIXED_LENGTH:
            raise Invalid(
                f"the dataset is {printable(kind, 80)}, and only the reads of a plain {_FIXED_LENGTH} can be "
                "worked out. Prefetch its files whole."
            )
        length = fields.count(dataset.get("sequence_length"), "dataset.sequence_length")
        tokens, longest = "data_loader.global_batch_size", "dataset.max_target_sequence_length"
        batch = sequences(fields.count(loader.get("global_batch_size"), tokens), length, tokens)
        target = fields.count(dataset.get("max_target_sequence_length") or length, longest)
        paths, masks = self._paths(others, formats, mix), self._listed("label_mask_paths")
        if masks and len(masks) != len(paths):
            raise Invalid(f"there are {len(paths)} paths but {len(masks)} label_mask_paths")
        if (seed := dataset.get("source_permutation_seed")) is not None:
            for files in (paths, masks):
                random.Random(fields.count(seed, "dataset.source_permutation_seed")).shuffle(files)
        folder = loader.get("work_dir") or dataset.get("work_dir")
        return TrainingRun(
            core=True,
            paths=tuple(paths),
            item_size=self._item_size(),
            sequence_length=length,
            batch=batch,
            seed=fields.count(loader.get("seed"), "data_loader.seed"),
            masks=tuple(masks),
            chunk=sequences(target, length, longest),
            order_folder=folder if isinstance(folder, str) else None,
        )

    def _item_size(self) -> int:
        if (dtype := self._dataset.get("dtype")) is None:
            vocabulary = fields.count(self._tokenizer.get("vocab_size"), "dataset.tokenizer.vocab_size")
            return next(size for size in (1, 2, 4, 8) if vocabulary <= 256**size)
        if (name := fields.text(dtype, "dataset.dtype")) not in ITEM_SIZES:
            raise Invalid(f"dataset.dtype is '{printable(name, 40)}'; expected a type such as uint32")
        return ITEM_SIZES[name]

    def _paths(self, others: Sequence[str], formats: Sequence[DocumentFormat], mix: dict[str, str | None]) -> list[str]:
        if self._dataset.get("mix") is None and not others:
            if paths := self._listed("paths"):
                return paths
            raise Invalid("neither dataset.paths nor dataset.mix names a file")
        if mix.get("mix_base") is None and (base := self._dataset.get("mix_base_dir")) is not None:
            mix["mix_base"] = locations.locate(fields.text(base, "dataset.mix_base_dir"), self._location)
        if mix.get("tokenizer") is None and (name := self._tokenizer.get("identifier")) is not None:
            mix["tokenizer"] = fields.text(name, "dataset.tokenizer.identifier")
        others = others or [_installed_mix(fields.text(self._dataset["mix"], "dataset.mix"))]
        return list(read_corpus(others, self._store, formats, None, **mix).sequence)

    def _listed(self, key: str) -> list[str]:
        paths: list[str] = []
        for at, entry in enumerate(fields.items(self._dataset.get(key) or [], f"dataset.{key}")):
            path = locations.locate(fields.text(entry, f"dataset.{key}[{at}]"), self._location)
            if not (self._dataset.get("expand_glob") and globs.is_glob(path, "*", self._store)):
                paths.append(path)
            elif found := _expand_glob(path, self._store):
                paths += found
            else:
                raise Invalid(f"no file matches '{locations.show(path)}'")
        return paths


def _expand_glob(pattern: str, store: Store) -> list[str]:
    """By OLMo-core's rule: `**` and `**/` stand for anything, `*` stays within a folder, and hidden files count."""
    decode = unquote if locations.is_source(pattern) else str
    pieces = re.split(r"(\*\*/?|\*)", pattern)
    wanted = re.compile("".join(_WILDCARDS.get(piece) or re.escape(decode(piece)) for piece in pieces))
    folder = locations.folder_of(pieces[0])
    files = (file if folder else file.removeprefix("./") for file in store.walk(folder, "**" in pattern))
    found = sorted((file for file in files if wanted.fullmatch(decode(file))), key=decode)
    if leftover := next((file for file in found if is_leftover(file[len(folder) :])), None):
        notices.say(f"OLMo-core will train on {locations.show(leftover)}, which seems to be no data. Move it away.")
    return found


def _installed_mix(name: str) -> str:
    """Finds the file without importing OLMo-core, which would load torch."""
    file = f"{os.path.basename(name)}.txt"
    package = importlib.util.find_spec("olmo_core")
    for folder in (package and package.submodule_search_locations) or ():
        if os.path.isfile(path := os.path.join(folder, "data", "mixes", file)):
            return path
    raise Invalid(
        f"it names the mix '{printable(name, 80)}', which is not installed here. "
        f"Give olmo_core/data/mixes/{printable(file, 80)} as a second argument."
    )
