#!/bin/bash
# Installs milkweed under a Python of conda-forge's, and runs a pool, an archive and a bucket there.
#     check_conda.sh python=3.11
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$(mktemp -d)/env
trap 'rm -rf "$(dirname "$prefix")"' EXIT

micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$1" pip
export PATH=$prefix/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # Only what the tests import is compiled, and that once.
python --version
python -m pip install --quiet --no-compile '.[s3]' hypothesis pytest pytest-timeout pytest-xdist trustme
python -m pytest -q -n 2 \
    tests/test_old_glibc.py \
    tests/pool/test_encryption.py::test_a_flipped_bit_costs_one_more_transfer \
    tests/sources/archive/test_sharing.py::test_the_first_job_reads_it_once_index_included \
    tests/sources/objects/test_reading.py::test_a_large_object_comes_in_parallel_ranges \
    tests/sources/objects/test_huge_objects.py::test_a_search_outside_it_fails_and_leaves_the_offset
