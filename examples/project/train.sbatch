#!/bin/bash
# From the project's directory, which README.md sets up:  sbatch train.sbatch
#SBATCH --nodes=4
#SBATCH --time=30
set -eu

MASTER_ADDR=$(scontrol show hostnames | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NNODES LOCAL_RANK=0

srun milkweed run -- sh -c 'RANK=$SLURM_PROCID exec .venv/bin/python train.py'
