"""What decides a run's reads."""

from dataclasses import dataclass

from rangefetch.errors import Invalid

ITEM_SIZES = {f"{sign}int{8 * size}": size for sign in ("u", "") for size in (1, 2, 4, 8)}
MAX_CONFIG = 32 << 20


@dataclass(frozen=True, slots=True)
class TrainingRun:
    core: bool
    """OLMo-core, or else OLMo."""
    paths: tuple[str, ...]
    item_size: int
    sequence_length: int
    batch: int
    """Sequences in one step, over all ranks."""
    seed: int
    masks: tuple[str, ...] = ()
    epoch: int = 1
    drop_last: bool = True
    skipped: int = 0
    """Batches that are skipped before step 1."""
    chunk: int = 1
    """Consecutive instances that are shuffled as one."""
    order_folder: str | None = None
    """Where the trainer saves its order, if that can be worked out here."""


def sequences(tokens: int, sequence_length: int, what: str) -> int:
    if not tokens or not sequence_length or tokens % sequence_length:
        raise Invalid(f"{what} is {tokens:,}; expected a multiple of the sequence length, {sequence_length:,}")
    return tokens // sequence_length
