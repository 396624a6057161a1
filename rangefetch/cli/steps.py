"""The options with which prefetch fetches only what an OLMo or OLMo-core run will read.

    @step_options                      # passes one parameter, `steps: Steps | None`
    def prefetch(corpus, mix_base, tokenizer, steps, share, ...):
        reads = planned_reads(steps, corpus, store, mix_base=mix_base, tokenizer=tokenizer, share=share)
        if reads is None: ...          # no such option was given: read_corpus, and fetch whole files
        elif steps.follow: ...         # keep a window ahead of the reader
        else: ...                      # fetch them all now

`corpus` is the raw CORPUS arguments, because OLMo-core's config.json is understood only here. `reads`
yields (url, offset, length) lazily, in reading order, and can be iterated more than once. It already is this
node's share.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from rangefetch.cluster.share import Share
from rangefetch.corpus import Store, locations, read_corpus
from rangefetch.errors import Invalid, printable
from rangefetch.formats.olmo import ITEM_SIZES

_MAX_WORLD = 1 << 20
_SPAN = re.compile(r"\s*([0-9]{1,15})\s*(?:(-)\s*([0-9]{1,15})?\s*)?")
_POSITIVE, _NATURAL = click.IntRange(1, 1 << 40), click.IntRange(min=0)


@dataclasses.dataclass(frozen=True, slots=True)
class Steps:
    """The options as given."""

    steps: tuple[int, int | None] | None = None
    ranks: tuple[int, ...] | None = None
    world_size: int | None = None
    epoch: int | None = None
    global_indices: str | None = None
    follow: bool = False
    sequence_length: int | None = None
    batch_tokens: int | None = None
    dtype: str | None = None
    seed: int | None = None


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
    click.option("--ranks", metavar="LIST", callback=_ranks, help="This node's data-parallel ranks, as 8-15."),
    click.option(
        "--world-size", metavar="N", type=click.IntRange(1, _MAX_WORLD), help="The run's data-parallel ranks."
    ),
    click.option("--epoch", metavar="N", type=_NATURAL, help="The epoch of step 1, if not the config's."),
    click.option("--global-indices", metavar="FILE", help="The run's saved order, instead of computing it."),
    click.option("--follow", is_flag=True, help="Stay just ahead of the run, instead of fetching all first."),
    click.option("--sequence-length", metavar="N", type=_POSITIVE, help="For OLMo-core without a config."),
    click.option("--batch-tokens", metavar="N", type=_POSITIVE, help="Likewise: the global batch size."),
    click.option(
        "--dtype",
        metavar="TYPE",
        type=click.Choice(list(ITEM_SIZES), case_sensitive=False),
        help="Likewise, or for --check: the tokens' type, as uint32.",
    ),
    click.option("--seed", metavar="N", type=_NATURAL, help="Likewise: the data loader's seed."),
)


def step_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `steps: Steps | None`."""

    @functools.wraps(command)
    def packed(*arguments: Any, **options: Any) -> None:
        steps = Steps(**{field.name: options.pop(field.name) for field in dataclasses.fields(Steps)})
        command(*arguments, steps=None if steps == Steps() else steps, **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), packed)


def planned_reads(
    steps: Steps | None,
    corpus: Sequence[str],
    store: Store,
    *,
    mix_base: str | None = None,
    tokenizer: str | None = None,
    share: Share | None = None,
) -> Iterable[tuple[str, int, int]] | None:
    """Asks the files' sizes and settles the order now, so that a mistake is an error before any fetch."""
    if steps is None:
        return None
    from rangefetch.corpus import olmo_plan, olmo_runs  # They load NumPy.

    ranks = _own_ranks(steps, share)
    if steps.global_indices is not None and locations.is_remote(steps.global_indices):
        raise Invalid("--global-indices takes a local file. Download it first, with rangefetch get.")
    flags = {
        "--sequence-length": steps.sequence_length,
        "--batch-tokens": steps.batch_tokens,
        "--dtype": steps.dtype,
        "--seed": steps.seed,
    }
    given = [flag for flag, value in flags.items() if value is not None]
    paths: tuple[str, ...] = ()
    run = olmo_runs.from_core(corpus, store, mix_base, tokenizer)
    if run is None:
        found = read_corpus(corpus, store, mix_base=mix_base, tokenizer=tokenizer)
        paths = found.sequence
        if found.configs and paths != found.configs[0].train.paths:
            raise Invalid("steps belong to one run: give its config and nothing else")
        run = olmo_runs.from_olmo(found.configs[0]) if found.configs else None
    if run is not None:
        if given:
            raise Invalid(f"{given[0]} is for a corpus without a config. Change the config instead.")
    elif steps.sequence_length and steps.batch_tokens and steps.dtype and steps.seed is not None:
        batch = olmo_runs.sequences(steps.batch_tokens, steps.sequence_length, "--batch-tokens")
        run = olmo_runs.Run(True, paths, ITEM_SIZES[steps.dtype], steps.sequence_length, batch, steps.seed)
    else:
        raise Invalid(
            "a run's reads are worked out from an OLMo config or OLMo-core's config.json, and the corpus is "
            f"neither. For OLMo-core, you can add {', '.join(flag for flag in flags if flag not in given)}."
        )
    first, last = steps.steps or (1, None)
    selection = olmo_plan.Selection(first, last, ranks, steps.world_size or 1, steps.epoch, steps.global_indices)
    return olmo_plan.Plan(run, store, selection)


def _own_ranks(steps: Steps, share: Share | None) -> tuple[int, ...]:
    world = steps.world_size
    if steps.ranks is not None and share is not None:
        raise Invalid("--ranks and --share both choose this node's ranks. Give one of them.")
    if world is None:
        if steps.ranks is not None or share is not None:
            raise Invalid("this node's reads depend on the number of data-parallel ranks. Add --world-size.")
        return (0,)
    if share is not None:
        return share.ranks(world)
    if steps.ranks is not None and steps.ranks[-1] >= world:
        raise Invalid(f"there is no rank {steps.ranks[-1]} in a world of {world}: ranks count from 0")
    return steps.ranks or tuple(range(world))
