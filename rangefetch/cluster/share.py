"""Which part of a corpus, or which ranks of a run, one node fetches."""

import dataclasses
import re
from collections.abc import Mapping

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
    """Every node gets an equal part of the remote shards, and all the indexes and lists."""
    if share is None:
        return corpus
    remote = tuple(shard for shard in corpus.shards if shard.remote)
    return dataclasses.replace(corpus, shards=remote[share.node :: share.nodes])


def parse_share(text: str, environment: Mapping[str, str]) -> Share:
    origin = "--share"
    if is_auto(text):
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


def is_auto(text: str) -> bool:
    return text.strip().lower() == "auto"
