"""The options with which prefetch works on a cluster.

    @share_options                     # passes one parameter, `share: Share | None`
    def prefetch(corpus, share, ...):
        found = own_part(read_corpus(corpus, store), share)

With --ray the decorated command is not called here. It runs on each node instead, as
`rangefetch prefetch --json` with the same arguments; see `rangefetch.cli.ray_nodes`.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from rangefetch.corpus import Corpus
from rangefetch.errors import Invalid, printable

_VARIABLES = (
    ("GROUP_RANK", "GROUP_WORLD_SIZE"),  # torchrun comes first, since it may run inside a Slurm job.
    ("SLURM_NODEID", "SLURM_STEP_NUM_NODES"),
    ("SLURM_NODEID", "SLURM_JOB_NUM_NODES"),
    ("SLURM_NODEID", "SLURM_NNODES"),
)
_FRACTION = re.compile(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*")


@dataclasses.dataclass(frozen=True, slots=True)
class Share:
    node: int
    """Counts from 0."""
    nodes: int

    def ranks(self, world_size: int) -> tuple[int, ...]:
        """This node's block of ranks, as torchrun and Slurm lay them out."""
        each, left = divmod(world_size, self.nodes)
        if left:
            raise Invalid(f"{world_size} ranks cannot be split evenly among {self.nodes} nodes. Use --ranks.")
        return tuple(range(self.node * each, (self.node + 1) * each))


def own_part(corpus: Corpus, share: Share | None) -> Corpus:
    """Deals out the remote shards. Every node keeps the indexes and lists, which all loaders open."""
    if share is None:
        return corpus
    remote = tuple(shard for shard in corpus.shards if shard.remote)
    return dataclasses.replace(corpus, shards=remote[share.node :: share.nodes])


def parse_share(text: str, environment: Mapping[str, str]) -> Share:
    origin = "--share"
    if _is_auto(text):
        names = next((pair for pair in _VARIABLES if all(map(environment.get, pair))), None)
        if names is None:
            raise Invalid(
                "--share auto found neither torchrun's GROUP_RANK and GROUP_WORLD_SIZE nor Slurm's "
                "SLURM_NODEID and SLURM_JOB_NUM_NODES. Give the share as NODE/NODES."
            )
        origin, text = "/".join(names), "/".join(environment[name] for name in names)
    match = _FRACTION.fullmatch(text)
    if match is None or int(match[1]) >= int(match[2]):
        raise Invalid(
            f"{origin} is '{printable(text, 40)}'; expected NODE/NODES with nodes counted from 0, such as 0/4 to 3/4"
        )
    return Share(int(match[1]), int(match[2]))


def _is_auto(text: str) -> bool:
    return text.strip().lower() == "auto"


def share_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `share: Share | None`, and takes the command over if --ray is given."""

    @click.option(
        "--share",
        metavar="NODE/NODES|auto",
        help="Fetch only this node's part, as 0/4. auto asks torchrun, Slurm or Ray which that is.",
    )
    @click.option("--ray", metavar="ADDRESS", help="Run on every node of this Ray cluster, or of 'auto'.")
    @functools.wraps(command)
    def packed(*arguments: Any, share: str | None, ray: str | None, **options: Any) -> None:
        if ray is None:
            return command(*arguments, share=None if share is None else parse_share(share, os.environ), **options)
        if share is not None and not _is_auto(share):
            raise Invalid("with --ray, each node has a share of its own. Give --share auto, or no --share.")
        from rangefetch.cli.ray_nodes import prefetch_everywhere

        return prefetch_everywhere(ray, shared=share is not None, as_json=options["as_json"])

    return packed
