"""The variables in which launchers tell a process its rank and the number of ranks."""

SLURM = ("SLURM_PROCID", "SLURM_NTASKS")
VARIABLES = (  # A launcher comes before those that it may run under.
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    SLURM,
)
