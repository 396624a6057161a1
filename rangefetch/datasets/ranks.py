"""Which of a run's processes this one is."""

import sys
from collections.abc import Mapping

from rangefetch.datasets.dataset import whole
from rangefetch.errors import Invalid, printable
from rangefetch.protocol import launchers


def rank_and_world_size(rank: int | None, world_size: int | None, environment: Mapping[str, str]) -> tuple[int, int]:
    """What is not given comes from torch.distributed, or else from the launcher's variables."""
    if rank is None or world_size is None:
        found = of_torch() or _of_launcher(environment)
        if found is None and world_size not in (None, 1):
            raise Invalid(
                "world_size is given, but neither torch.distributed nor a launcher tells the rank. Give rank."
            )
        own, size = found or (0, 1)
        rank, world_size = own if rank is None else rank, size if world_size is None else world_size
    rank, world_size = whole("rank", rank, 0), whole("world_size", world_size, 1)
    if rank >= world_size:
        raise Invalid(f"rank {rank} does not exist with a world_size of {world_size}: ranks count from 0")
    return rank, world_size


def of_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _of_launcher(environment: Mapping[str, str]) -> tuple[int, int] | None:
    # A batch script has the variables of all its job's tasks, though only `srun` starts more than one.
    is_batch_script = "SLURM_JOB_ID" in environment and "SLURM_STEP_ID" not in environment
    for names in launchers.VARIABLES:
        if is_batch_script and names == launchers.SLURM:
            continue
        rank, size = (environment.get(name, "").strip() for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
        if rank not in ("", "0") or size not in ("", "1"):
            raise Invalid(
                f"{names[0]} is '{printable(rank, 40)}' and {names[1]} is '{printable(size, 40)}', but both must be "
                "whole numbers. Start torch.distributed first, or give rank and world_size."
            )
    return None
