#!/bin/sh
# Slurm's Epilog, which root runs on each node after each job. A failure would drain the node.
PREFIX=${MILKWEED_PREFIX:-/opt/milkweed}
timeout 60 "$PREFIX/command/milkweed" clean --all-users --older-than "${MILKWEED_AGE:-3d}" || true
