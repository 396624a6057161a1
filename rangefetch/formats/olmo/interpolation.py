"""OmegaConf's `${...}`, resolved one key at a time, so that a key that nobody asks for cannot fail."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from rangefetch.corpus import locations
from rangefetch.errors import Invalid, printable

Resolver = Callable[[list[str]], object]
Key = tuple[str | int, ...]

_MAX_DEPTH = 32
_MAX_TEXT = 16 * 1024
_TOKEN = re.compile(r"\\\$\{|\$\{|\}")
_CALL = re.compile(r"([\w.-]+)\s*:(.*)", re.DOTALL)
_ARGUMENT = re.compile(r"""\s*(?:'([^']*)'\s*|"([^"]*)"\s*|([^,]*))(?:,|$)""")


class LazyConfig:
    """A parsed config. `resolvers` are the only `${name:...}` calls that it may make."""

    def __init__(self, root: dict[Any, Any], resolvers: Mapping[str, Resolver]) -> None:
        self._root = root
        self._resolvers = resolvers
        self._known: dict[Key, Any] = {}
        self._open: list[Key] = []

    def get(self, *key: str | int) -> Any:
        """The value at a key, or None. The members of a list or a table need a `get` of their own."""
        if not key:
            return self._root
        if key not in self._known:
            parent, last = self.get(*key[:-1]), key[-1]
            value = None
            if isinstance(parent, dict):
                value = parent.get(last)
            elif isinstance(parent, list) and str(last).isdecimal() and int(last) < len(parent):
                value = parent[int(last)]
            if not isinstance(value, str) or "${" not in value:
                return value
            if key in self._open or len(self._open) > _MAX_DEPTH:
                raise Invalid(f"{spell(key)} refers to itself, or through more than {_MAX_DEPTH} other keys")
            self._open.append(key)
            try:
                self._known[key] = self._expand(value, key)
            finally:
                self._open.pop()
        return self._known[key]

    def _expand(self, text: str, key: Key) -> Any:
        levels: list[list[Any]] = [[]]
        position = 0
        for token in _TOKEN.finditer(text):
            levels[-1].append(text[position : token.start()])
            position = token.end()
            if token[0] == "${":
                levels.append([])
            elif token[0] == "}" and len(levels) > 1:
                expression = self._join(levels.pop(), key)
                levels[-1].append(self._evaluate(expression.strip(), key))
            else:
                levels[-1].append(token[0].lstrip("\\"))
        if len(levels) > 1:
            raise Invalid(f"{spell(key)} has a '${{' that is never closed")
        parts = [part for part in (*levels[0], text[position:]) if part != ""]
        return parts[0] if len(parts) == 1 else self._join(parts, key)

    def _join(self, parts: list[Any], key: Key) -> str:
        if any(isinstance(part, list | dict) for part in parts):
            raise Invalid(f"{spell(key)} puts a list or a table inside text")
        if sum(len(str(part)) for part in parts) > _MAX_TEXT:
            raise Invalid(f"{spell(key)} expands to more than {_MAX_TEXT} characters")
        return "".join(map(str, parts))

    def _evaluate(self, expression: str, key: Key) -> Any:
        if call := _CALL.fullmatch(expression):
            name, listed = call.groups()
            if name not in self._resolvers:
                raise Invalid(
                    f"{spell(key)} calls '{printable(name, 60)}', which is not available here. "
                    "Write the value out in a local copy of the config."
                )
            found = _ARGUMENT.finditer(listed)
            arguments = [
                match[1] or match[2] or (match[3] or "").strip()
                for match in found
                if match[0] or listed.endswith(",") or not listed
            ]
            try:
                return self._resolvers[name](arguments)
            except Invalid as error:
                raise Invalid(f"{spell(key)}: {error}") from None
        dots = len(expression) - len(expression.lstrip("."))
        steps = [step for step in re.split(r"[.\[\]]", expression) if step]
        value = self.get(*(key[:-dots] if dots else ()), *steps) if 0 < len(steps) <= _MAX_DEPTH else None
        if value is None:
            raise Invalid(f"{spell(key)} refers to '{printable(expression, 80)}', which the config does not set")
        return value


def spell(key: Key) -> str:
    """`data.paths[3]`."""
    return printable("".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key).lstrip("."))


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


LOCAL_RESOLVERS: dict[str, Resolver] = {"oc.env": _variable, "path.glob": _glob, "path.choose": _choose}
