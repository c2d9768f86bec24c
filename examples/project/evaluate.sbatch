#!/bin/bash
# Beside train.sbatch:  sbatch evaluate.sbatch
#SBATCH --time=30

srun milkweed run -- .venv/bin/python evaluate.py
