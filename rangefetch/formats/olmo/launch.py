"""An OLMo training command: its config with the overrides applied, this node's ranks, and where it resumes."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml

from rangefetch.corpus import locations
from rangefetch.corpus.text import decode, in_file
from rangefetch.errors import Invalid
from rangefetch.formats.olmo.config import load_yaml, parse_config
from rangefetch.formats.olmo.interpolation import LOCAL_RESOLVERS, Key, LazyConfig, spell
from rangefetch.formats.olmo.plan import Steps

_PATH_KEYS = ("paths", "datasets", "label_mask_paths")
_SETS_PATHS = re.compile(rf"evaluators|data\.({'|'.join(_PATH_KEYS)})(\..*)?")
_CHECKPOINT = re.compile(r"step([0-9]+)(-unsharded)?/?$")


class Launch:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = list(command)
        found = [at for at, word in enumerate(command) if word.endswith((".yaml", ".yml")) and "=" not in word]
        if not found or locations.is_remote(command[found[0]]):
            raise Invalid("--olmo needs a local config among the command's own arguments, as in: train.py config.yaml")
        self._at = found[0]
        self.config_file = command[self._at]
        self._overrides = [_override(word) for word in command[self._at + 1 :]]
        try:
            self._text = decode(Path(self.config_file).read_bytes())
            root = load_yaml(self._text)
            for key, value in self._overrides if isinstance(root, dict) else ():
                _merge(root, key.split("."), load_yaml(value))
            run, shards = parse_config(root, self.config_file)
        except Invalid as error:
            raise in_file(locations.show(self.config_file), error) from None
        assert isinstance(root, dict)
        self._config = LazyConfig(root, LOCAL_RESOLVERS)
        self.run = dataclasses.replace(run, order_folder=None)  # The trainer is about to write its order again.
        self.urls = [shard.location for shard in shards if shard.remote]

    def command(self, folder: str, address_of: Callable[[str], str]) -> list[str]:
        """With a copy of the config in `folder`, in which only the data's URLs differ."""
        root = cast(yaml.Node, yaml.compose(self._text))
        if "evaluators" in dict(self._overrides):
            _set_node(root, ("evaluators",), self._config.get("evaluators"))
        for section in self._sections():
            for name in _PATH_KEYS:
                if self._config.get(*section, name):
                    _set_node(root, (*section, name), self._addresses((*section, name), address_of))
        path = os.path.join(folder, os.path.basename(self.config_file))
        Path(path).write_text(yaml.serialize(root), encoding="utf-8", errors="surrogateescape")
        later = zip(self._command[self._at + 1 :], self._overrides, strict=True)
        return [*self._command[: self._at], path, *(word for word, (key, _) in later if not _SETS_PATHS.fullmatch(key))]

    def _sections(self) -> Iterator[Key]:
        yield ("data",)
        yield from (("evaluators", at, "data") for at in range(len(self._config.get("evaluators") or ())))

    def _addresses(self, key: Key, address_of: Callable[[str], str]) -> Any:
        value = self._config.get(*key)
        if isinstance(value, dict):
            return {label: self._addresses((*key, label), address_of) for label in value}
        paths = (str(self._config.get(*key, at)) for at in range(len(value or ())))
        return [
            address_of(locations.locate(path)) if locations.is_remote(locations.locate(path)) else path
            for path in paths
        ]

    def steps(self, environ: Mapping[str, str]) -> Steps:
        """What this node is about to read. Raises Invalid if the command does not say which ranks it has."""
        world, ranks = _ranks(self._command[: self._at], environ)
        return Steps((self._steps_done() + 1, None), ranks, world)

    def _setting(self, key: str) -> Any:
        with contextlib.suppress(Invalid):
            return self._config.get(key)
        return NotImplemented  # As for ${path.last_checkpoint:...}.

    def _steps_done(self) -> int:
        """By the name of the checkpoint. If that misleads, the plan finds the reader's place itself."""
        if self._setting("restore_dataloader") is False or self._setting("reset_trainer_state") is True:
            return 0
        path, saved = self._setting("load_path"), list[str]()
        if self._setting("try_load_latest_save") is True or path is NotImplemented:
            with contextlib.suppress(OSError):
                saved = os.listdir(str(self._setting("save_folder")))
        given = [os.path.realpath(path)] if isinstance(path, str) else []
        for names in (saved, given):
            if steps := [int(match[1]) for name in names if (match := _CHECKPOINT.search(name))]:
                return max(steps)
        return 0


def _override(word: str) -> tuple[str, str]:
    """As OLMo's script reads it."""
    key, equals, value = word.partition("=")
    return key.strip("-").replace("-", "_"), value if equals else "true"


def _merge(table: Any, steps: list[str], value: object) -> None:
    first, *rest = steps
    if not rest and not (isinstance(value, dict) and isinstance(table.get(first), dict)):
        table[first] = value
        return
    inner = table[first] = dict(table[first]) if isinstance(table.get(first), dict) else {}  # An alias may share it.
    if rest:
        _merge(inner, rest, value)
    elif isinstance(value, dict):
        for name, one in value.items():
            _merge(inner, [name], one)


def _set_node(root: yaml.Node, key: Key, value: object) -> None:
    """Working on nodes keeps every other value as it was written."""
    node: Any = root
    for step in key[:-1]:
        if isinstance(node, yaml.MappingNode):
            node = next((inner for name, inner in reversed(node.value) if name.value == step), None)
        elif isinstance(node, yaml.SequenceNode):
            node = node.value[step]
    if not isinstance(node, yaml.MappingNode):
        raise Invalid(f"--olmo needs {spell(key[:-1])} to be written out in the config")
    (pair,) = cast(yaml.Node, yaml.compose(yaml.safe_dump({key[-1]: value}))).value
    node.value = [*(one for one in node.value if one[0].value != key[-1]), pair]


def _ranks(launcher: Sequence[str], environ: Mapping[str, str]) -> tuple[int, tuple[int, ...] | None]:
    words = [part for word in launcher for part in word.split("=", 1)]

    def option(name: str) -> str | None:
        given = (words[at + 1] for at, word in enumerate(words[:-1]) if word.replace("_", "-") == f"--{name}")
        return next(given, environ.get(f"PET_{name.replace('-', '_').upper()}"))

    nodes, each, node = option("nnodes") or "1", option("nproc-per-node"), option("node-rank")
    if (
        each is None
        and nodes == "1"
        and (world := environ.get("WORLD_SIZE", "")).isdecimal()
        and environ.get("RANK", "").isdecimal()
    ):
        return int(world), (int(environ["RANK"]),)  # There is one `run` for each rank.
    if nodes == "1":
        return int(each) if each and each.isdecimal() else 1, None
    if not (nodes.isdecimal() and each and each.isdecimal() and node and node.isdecimal()):
        raise Invalid("give torchrun --nnodes, --nproc-per-node and --node-rank as numbers")
    return int(nodes) * int(each), tuple(range(int(node) * int(each), (int(node) + 1) * int(each)))
