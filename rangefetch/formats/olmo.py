"""What an OLMo training config says about its data. Absent keys take OLMo's own defaults."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from rangefetch.errors import Invalid, printable
from rangefetch.formats.interpolation import Document, Key, Resolver, spell
from rangefetch.parsers import fields

ITEM_SIZES = {f"{sign}int{8 * size}": size for sign in ("u", "") for size in (1, 2, 4, 8)}

_MAX_DEPTH = 64
_MAX_NODES = 2_000_000
_WORDS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)


@dataclass(frozen=True, slots=True)
class Data:
    """One `data:` section."""

    paths: tuple[str, ...]
    """In OLMo's order, with repeats."""
    label_masks: tuple[str, ...]
    """Empty, or one for each path."""
    dtype: str

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]


@dataclass(frozen=True, slots=True)
class Config:
    train: Data
    evaluations: tuple[Data, ...]
    sequence_length: int
    seed: int
    """The seed of the shuffle: `data.seed`, or else the run's."""
    epoch: int
    global_batch_size: int
    fast_forward_batches: int
    drop_last: bool
    save_folder: str | None
    """None if it cannot be worked out here, as when it names a variable that only the job has."""
    vocab_size: int
    embedding_size: int


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Builds plain values only. A tagged object, which a saved config may hold, becomes a placeholder."""


_Loader.add_multi_constructor("", lambda loader, tag, node: NotImplemented)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)


def load_yaml(text: str) -> object:
    try:
        _bound(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} is " if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise Invalid(f"{line}not valid YAML: {printable(problem)}") from None
    except Invalid:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise Invalid(f"not valid YAML: {printable(str(error))}") from None


def _bound(text: str) -> None:
    """Refuses nesting that would overflow libyaml's stack, and aliases that multiply."""
    nodes, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        nodes += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _MAX_DEPTH or nodes > _MAX_NODES:
            raise Invalid(f"it is over the limit of {_MAX_DEPTH} levels or {_MAX_NODES:,} values")


def is_config(root: object) -> bool:
    data = root.get("data") if isinstance(root, dict) else None
    return isinstance(data, dict) and ("paths" in data or "datasets" in data)


def parse_config(root: dict[Any, Any], resolvers: Mapping[str, Resolver], locate: Callable[[str], str]) -> Config:
    """`locate` turns each path as written into the form to keep, or raises Invalid."""
    document = Document(root, resolvers)

    def number(*key: str, default: int) -> int:
        value = document.get(*key)
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = int(value)
        return default if value is None else fields.count(value, spell(key))

    evaluators = fields.items(document.get("evaluators") or [], "evaluators")
    sections = (_data(document, ("evaluators", index, "data"), locate) for index in range(len(evaluators)))
    train = _data(document, ("data",), locate)
    if not train.paths:
        raise Invalid("neither data.paths nor data.datasets names a file")
    try:
        save_folder = str(document.get("save_folder") or "./")
    except Invalid:
        save_folder = None
    drop_last = document.get("data", "drop_last") or False
    if isinstance(drop_last, str | int):
        drop_last = _WORDS.get(str(drop_last).lower(), drop_last)
    model = fields.table(document.get("model") or {}, "model")
    vocab_size = number("model", "vocab_size", default=50257)
    # An absent embedding_size has a default of its own; a null one follows the vocabulary.
    embedding_size = number("model", "embedding_size", default=0 if "embedding_size" in model else 50304)
    config = Config(
        train=train,
        evaluations=tuple(section for section in sections if section.paths),
        sequence_length=number("model", "max_sequence_length", default=1024),
        seed=number("data", "seed", default=number("seed", default=6198)),
        epoch=number("epoch", default=0),
        global_batch_size=number("global_train_batch_size", default=512),
        fast_forward_batches=number("fast_forward_batches", default=0),
        drop_last=fields.flag(drop_last, "data.drop_last"),
        save_folder=save_folder,
        vocab_size=vocab_size,
        embedding_size=max(embedding_size, vocab_size),
    )
    if not (config.sequence_length and config.global_batch_size and config.vocab_size):
        raise Invalid("model.max_sequence_length, model.vocab_size and global_train_batch_size must be above 0")
    return config


def _data(document: Document, section: Key, locate: Callable[[str], str]) -> Data:
    def listed(*steps: str) -> list[str]:
        key = (*section, *steps)
        paths = []
        for index in range(len(fields.items(document.get(*key) or [], spell(key)))):
            place = f"{spell(key)}[{index}]"
            path = fields.text(document.get(*key, index), place)
            try:
                paths.append(locate(path))
            except Invalid as error:
                raise Invalid(f"{place}: {error}") from None
        return paths

    name = spell(section)
    paths = listed("paths")
    datasets = fields.table(document.get(*section, "datasets") or {}, f"{name}.datasets")
    if paths and datasets:
        raise Invalid(f"{name} has both paths and datasets; OLMo takes only one of them")
    for label in sorted(datasets, key=str):
        paths += listed("datasets", label)
    masks = listed("label_mask_paths")
    if masks and len(masks) != len(paths):
        raise Invalid(f"{name} has {len(paths)} paths but {len(masks)} label_mask_paths; expected one for each")
    dtype = fields.text(document.get(*section, "memmap_dtype") or "uint16", f"{name}.memmap_dtype")
    if dtype not in ITEM_SIZES:
        raise Invalid(f"{name}.memmap_dtype is '{printable(dtype, 40)}'; expected one of {', '.join(ITEM_SIZES)}")
    return Data(tuple(paths), tuple(masks), dtype)
