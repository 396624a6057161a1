"""One module for each format. A new one needs no other change.

A module has `claim(subject) -> Claim`, which may look at the first page, and `check(subject)`, which sets
`subject.format`, reports through the subject, and may raise Damaged to stop. The strongest claim wins.
"""

import enum
import functools
import importlib
import pkgutil
from types import ModuleType

from rangefetch.check.subject import Subject


class Claim(enum.IntEnum):
    NONE = 0
    GUESS = 1
    NAME = 2
    CONTENT = 3
    INDEX = 4


@functools.cache
def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]


def check(subject: Subject) -> None:
    claim, module = max(((module.claim(subject), module) for module in _modules()), key=lambda pair: pair[0])
    if claim:
        module.check(subject)
    else:
        advice = "Nothing inside it was checked. If it holds bare tokens, pass --dtype."
        subject.unchecked("tokens, a tar or a shard that an index lists", "another format", advice)
