"""The variables in which launchers tell a process its rank, the number of ranks, and its job."""

import os

SLURM = ("SLURM_PROCID", "SLURM_NTASKS")
VARIABLES = (  # A launcher comes before those that it may run under.
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    SLURM,
)


def slurm_step() -> str:
    """The job and step at whose end Slurm kills this process and all that it has started. Empty outside Slurm."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return job and f"{job}.{os.environ.get('SLURM_STEP_ID', 'batch')}"
