"""The options with which prefetch fetches only what an OLMo or OLMo-core run will read."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from rangefetch.cli.progress import Activity
from rangefetch.cluster.share import Share
from rangefetch.corpus import Store, locations
from rangefetch.errors import Invalid, printable
from rangefetch.formats.olmo.plan import RunReads, Steps, find_run
from rangefetch.formats.olmo.run import ITEM_SIZES
from rangefetch.formats.table import FORMATS

_MAX_WORLD = 1 << 20
_SPAN = re.compile(r"\s*([0-9]{1,15})\s*(?:(-)\s*([0-9]{1,15})?\s*)?")
_POSITIVE, _NATURAL = click.IntRange(1, 1 << 40), click.IntRange(min=0)


def _steps(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int | None] | None:
    if text is None:
        return None
    if match := _SPAN.fullmatch(text):
        first, last = (int(match[1]), match[3]) if match[2] else (1, match[1])
        if first >= 1 and (last is None or int(last) >= first):
            return first, None if last is None else int(last)
    raise click.BadParameter(
        f"'{printable(text, 40)}' is not like 20 (the first 20), 101-200 or 101-. Steps count from 1."
    )


def _ranks(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    spans = []
    for part in text.split(","):
        match = _SPAN.fullmatch(part)
        last = match and (match[3] if match[2] else match[1])
        if not match or not last or not int(match[1]) <= int(last) < _MAX_WORLD:
            raise click.BadParameter(f"'{printable(text, 40)}' is not like 3, 8-15 or 0,2,4.")
        spans.append((int(match[1]), int(last)))
    ranks: list[int] = []
    for first, final in sorted(spans):
        ranks += range(max(first, ranks[-1] + 1) if ranks else first, final + 1)
    return tuple(ranks)


_OPTIONS = (
    click.option(
        "--steps",
        metavar="N|FIRST-LAST",
        callback=_steps,
        help="Fetch only what an OLMo or OLMo-core run reads in these steps, counted from 1.",
    ),
    click.option(
        "--ranks", metavar="LIST", callback=_ranks, help="This node's data-parallel ranks, such as 8-15. [default: all]"
    ),
    click.option(
        "--world-size",
        metavar="N",
        type=click.IntRange(1, _MAX_WORLD),
        help="The number of data-parallel ranks in the run.",
    ),
    click.option("--epoch", metavar="N", type=_NATURAL, help="The epoch of step 1. [default: the config's]"),
    click.option(
        "--global-indices", metavar="FILE", help="Read the order of the samples from this file, which the run saved."
    ),
    click.option("--follow", is_flag=True, help="Stay just ahead of the run, instead of fetching all first."),
    click.option(
        "--sequence-length",
        metavar="N",
        type=_POSITIVE,
        help="For OLMo-core without a config: the tokens in a sequence.",
    ),
    click.option(
        "--batch-tokens", metavar="N", type=_POSITIVE, help="For OLMo-core without a config: the global batch size."
    ),
    click.option(
        "--dtype",
        metavar="TYPE",
        type=click.Choice(list(ITEM_SIZES), case_sensitive=False),
        help="For OLMo-core without a config, or for --check: the tokens' type, such as uint32.",
    ),
    click.option("--seed", metavar="N", type=_NATURAL, help="For OLMo-core without a config: the data loader's seed."),
)


def step_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `steps: Steps | None`."""

    @functools.wraps(command)
    def packed(*arguments: Any, **options: Any) -> None:
        steps = Steps(**{field.name: options.pop(field.name) for field in dataclasses.fields(Steps)})
        command(*arguments, steps=None if steps == Steps() else steps, **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), packed)


def planned_reads(
    steps: Steps | None, corpus: Sequence[str], store: Store, *, share: Share | None = None, **mix: str | None
) -> RunReads | None:
    """This node's reads, or None if no such option was given. A mistake is an error now, before any fetch."""
    if steps is None:
        return None
    steps = dataclasses.replace(steps, ranks=_own_ranks(steps, share))
    if steps.global_indices is not None and locations.is_remote(steps.global_indices):
        raise Invalid("--global-indices takes a local file. Download it first, with rangefetch get.")
    with Activity("Preparing", store.describe):
        return RunReads(find_run(steps, corpus, store, FORMATS, **mix), store, steps)


def _own_ranks(steps: Steps, share: Share | None) -> tuple[int, ...] | None:
    world = steps.world_size
    if steps.ranks is not None and share is not None:
        raise Invalid("--ranks and --share both choose this node's ranks. Give one of them.")
    if world is None:
        if steps.ranks is not None or share is not None:
            raise Invalid("this node's reads depend on the number of data-parallel ranks. Add --world-size.")
        return None
    if share is not None:
        return share.ranks(world)
    if steps.ranks is not None and steps.ranks[-1] >= world:
        raise Invalid(f"there is no rank {steps.ranks[-1]} in a world of {world}: ranks count from 0")
    return steps.ranks
