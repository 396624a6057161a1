"""What a dataset format provides. Every field is optional."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rangefetch.check.file import CheckedFile, Context, Options
from rangefetch.corpus import Corpus, Shard
from rangefetch.corpus.format import Claim, DocumentFormat


@dataclass(frozen=True, kw_only=True)
class Format(DocumentFormat):
    """A check sets `file.format`, reports through the file, and may raise Damaged to stop."""

    check_listed: Mapping[type, Callable[[CheckedFile, Any], None]] = field(default_factory=dict)
    """For each type of `Shard.facts` that `read` makes, the check that takes them."""
    claim: Callable[[CheckedFile], Claim] = lambda file: Claim.NONE
    """Asked about a file with no facts. The winner's `check` runs."""
    check: Callable[[CheckedFile], None] = lambda file: None
    checks: str = ""
    """What its check looks at, for the report."""
    reads_little: Callable[[Shard, Options], bool] = lambda shard, options: False
    """Whether this is a file of its own that it checks without reading it through."""
    after_check: Callable[[Corpus, Context], Callable[[CheckedFile], None]] | None = None
    """Makes, once for a corpus, a further step for each of its files, sound or not."""
