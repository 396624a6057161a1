#!/bin/bash
# An OLMo run with one daemon on each node, which first fetches what that node's ranks read in the first steps.
#
#   sbatch train.sbatch config.yaml
#
# The config keeps its http:// paths. To fetch through parents, export RANGEFETCH_PARENT and
# RANGEFETCH_TOKEN_FILE before you submit.
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All of each node's memory, which --exclusive alone does not give. On a shared node, add a seventh to what the trainer
# needs: the daemon takes up to an eighth of the job's memory.
#SBATCH --mem=0
set -euo pipefail

export CONFIG=${1:?give the OLMo config}
export STEPS=${STEPS:-1000}
export RANKS_PER_NODE=${SLURM_GPUS_ON_NODE:-8}
export HEAD=$SLURMD_NODENAME

on_each_node() {
    rangefetch prefetch "$CONFIG" --steps "$STEPS" --share auto \
        --world-size $((SLURM_JOB_NUM_NODES * RANKS_PER_NODE))
    # A fixed node rank, so that this node gets the ranks that it fetched for.
    exec torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
        --nproc-per-node "$RANKS_PER_NODE" --master-addr "$HEAD" --master-port 29400 \
        scripts/train.py "$CONFIG"
}

srun --kill-on-bad-exit rangefetch run --redirect http -- bash -ec "$(declare -f on_each_node); on_each_node"
