"""What an OLMo training config says about its data. Absent keys take OLMo's own defaults."""

import contextlib
import os
import re
from typing import Any, NamedTuple

import yaml

from rangefetch.check.format import Format
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document
from rangefetch.corpus.text import BadLine
from rangefetch.errors import Invalid, printable
from rangefetch.formats import tokens
from rangefetch.formats.olmo.files import OlmoMask, OlmoTokens, check_mask, check_tokens, reads_little
from rangefetch.formats.olmo.interpolation import LOCAL_RESOLVERS, Key, LazyConfig, spell
from rangefetch.formats.olmo.run import ITEM_SIZES, MAX_CONFIG, TrainingRun
from rangefetch.parsers import fields

_KEY = re.compile(r"""^ *["']?(run_name|model|data|evaluators|save_folder)["']?\s*:(\s|$)""", re.M)
_MAX_DEPTH = 64
_MAX_NODES = 2_000_000
_WORDS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)


class _DataSection(NamedTuple):
    paths: tuple[str, ...]
    """In OLMo's order, with repeats."""
    masks: tuple[str, ...]
    """Empty, or one for each path."""
    dtype: str


class _PlainLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Builds plain values only. A tagged object, which a saved config may hold, becomes a placeholder."""


_PlainLoader.add_multi_constructor("", lambda loader, tag, node: NotImplemented)
_PlainLoader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)


def _recognise(page: FirstPage) -> Claim:
    if named_as_data(page.name):
        return Claim.NONE
    if not page.plain or page.size > MAX_CONFIG:
        return Claim.GUESS if page.json and '"run_name"' in page.text else Claim.NONE
    if _KEY.search(page.text):
        return Claim.CERTAIN
    may_be_yaml = not locations.is_url(page.lines[0]) if page.lines else not page.whole
    return Claim.NAME if may_be_yaml and page.name.lower().endswith((".yaml", ".yml")) else Claim.NONE


def load_yaml(text: str) -> object:
    try:
        _bound(text)
        return yaml.load(text, _PlainLoader)
    except yaml.MarkedYAMLError as error:
        problem = f"not valid YAML: {printable(', '.join(filter(None, (error.context, error.problem))))}"
        mark = error.problem_mark
        raise BadLine(f"line {mark.line + 1} is {problem}") if mark else Invalid(problem) from None
    except Invalid:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise Invalid(f"not valid YAML: {printable(str(error))}") from None


def _bound(text: str) -> None:
    """Refuses nesting that would overflow libyaml's stack, and aliases that multiply."""
    nodes, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _PlainLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        nodes += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _MAX_DEPTH or nodes > _MAX_NODES:
            raise Invalid(f"it is over the limit of {_MAX_DEPTH} levels or {_MAX_NODES:,} values")


def _is_config(root: dict[Any, Any]) -> bool:
    return isinstance(data := root.get("data"), dict) and ("paths" in data or "datasets" in data)


def _read(document: Document) -> None:
    run, shards = parse_config(load_yaml(document.text), document.location)
    document.builder.configs.append(run)
    document.builder.sequence += run.paths
    document.builder.add(shards, in_sequence=False)


def parse_config(root: object, source: str) -> tuple[TrainingRun, list[Shard]]:
    """The run, and every file that it or its evaluators read."""
    if not (isinstance(root, dict) and _is_config(root)):
        raise Invalid("it is YAML, but has neither the data.paths nor the data.datasets of an OLMo config")
    # With resolvers, a remote config could copy this machine's variables into a URL of its choosing.
    config = LazyConfig(root, {} if locations.is_remote(source) else LOCAL_RESOLVERS)

    def number(*key: str, default: int) -> int:
        value = config.get(*key)
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = int(value)
        return default if value is None else fields.count(value, spell(key))

    evaluators = fields.items(config.get("evaluators") or [], "evaluators")
    train = _data(config, ("data",), source)
    if not train.paths:
        raise Invalid("neither data.paths nor data.datasets names a file")
    sections = [train, *(_data(config, ("evaluators", index, "data"), source) for index in range(len(evaluators)))]
    try:
        order_folder = os.path.join(str(config.get("save_folder") or "./"), "train_data")
    except Invalid:  # It may name a variable that only the job has.
        order_folder = None
    drop_last = config.get("data", "drop_last") or False
    if isinstance(drop_last, str | int):
        drop_last = _WORDS.get(str(drop_last).lower(), drop_last)
    model = fields.table(config.get("model") or {}, "model")
    vocab_size = number("model", "vocab_size", default=50257)
    # An absent embedding_size has a default of its own; a null one follows the vocabulary.
    embedding_size = number("model", "embedding_size", default=0 if "embedding_size" in model else 50304)
    run = TrainingRun(
        core=False,
        paths=train.paths,
        masks=train.masks,
        item_size=ITEM_SIZES[train.dtype],
        sequence_length=number("model", "max_sequence_length", default=1024),
        seed=number("data", "seed", default=number("seed", default=6198)),
        epoch=number("epoch", default=0),
        batch=number("global_train_batch_size", default=512),
        skipped=number("fast_forward_batches", default=0),
        drop_last=fields.flag(drop_last, "data.drop_last"),
        order_folder=order_folder,
    )
    if not (run.sequence_length and run.batch and vocab_size):
        raise Invalid("model.max_sequence_length, model.vocab_size and global_train_batch_size must be above 0")
    shards: list[Shard] = []
    for paths, masks, dtype in sections:
        facts = OlmoTokens(dtype, run.sequence_length, vocab_size, max(embedding_size, vocab_size))
        shards += (Shard(path, facts=facts, source=source) for path in paths)
        for path, mask in zip(paths, masks, strict=False):
            shards.append(Shard(mask, facts=OlmoMask(path, ITEM_SIZES[dtype], run.sequence_length), source=source))
    return run, shards


def _data(config: LazyConfig, section: Key, source: str) -> _DataSection:
    def listed(*steps: str) -> list[str]:
        key = (*section, *steps)
        paths = []
        for index in range(len(fields.items(config.get(*key) or [], spell(key)))):
            place = f"{spell(key)}[{index}]"
            path = fields.text(config.get(*key, index), place)
            try:
                paths.append(locations.locate(path, source))
            except Invalid as error:
                raise Invalid(f"{place}: {error}") from None
        return paths

    name = spell(section)
    paths = listed("paths")
    datasets = fields.table(config.get(*section, "datasets") or {}, f"{name}.datasets")
    if paths and datasets:
        raise Invalid(f"{name} has both paths and datasets; OLMo takes only one of them")
    for label in sorted(datasets, key=str):
        paths += listed("datasets", label)
    masks = listed("label_mask_paths")
    if masks and len(masks) != len(paths):
        raise Invalid(f"{name} has {len(paths)} paths but {len(masks)} label_mask_paths; expected one for each")
    dtype = fields.text(config.get(*section, "memmap_dtype") or "uint16", f"{name}.memmap_dtype")
    if dtype not in ITEM_SIZES:
        raise Invalid(f"{name}.memmap_dtype is '{printable(dtype, 40)}'; expected one of {', '.join(ITEM_SIZES)}")
    return _DataSection(tuple(paths), tuple(masks), dtype)


FORMAT = Format(
    recognise=_recognise,
    recognise_json=lambda root, name: _is_config(root),
    read=_read,
    check_listed={OlmoTokens: check_tokens, OlmoMask: check_mask},
    checks=tokens.CHECKS,
    reads_little=reads_little,
)
