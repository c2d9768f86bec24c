"""Installs milkweed with the oldest version of each library that it declares, and tests it there."""

import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
EXTRAS = ["report", "s3"]
TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "trustme"]
# Between them, these use each library in each way that milkweed does.
TESTS = [
    "tests/cli/test_printing.py::test_a_closed_stdout_is_too",
    "tests/config/test_command_line.py",
    "tests/config/test_limits.py",
    "tests/config/test_monarch.py",
    "tests/pool/test_encryption.py::test_a_flipped_bit_costs_one_more_transfer",
    "tests/ray/test_ray_link.py",
    "tests/run/test_wrapping.py::test_long_work_shows_progress",
    "tests/sources/objects/test_credentials.py::test_another_region_behind_a_private_authority",
    "tests/sources/objects/test_credentials.py::test_expiring_credentials_are_renewed",
    "tests/sources/objects/test_credentials.py::test_the_endpoint_for_s3_overrules_the_general_one",
    "tests/sources/objects/test_quirks.py::test_a_job_reads_an_object_as_it_is_stored",
    "tests/sources/objects/test_reading.py::test_a_large_object_comes_in_parallel_ranges",
    "tests/tracing/format",
    "tests/tracing/record/test_command.py::test_the_node_and_its_gpus_are_sampled",
    "tests/report/test_savings.py::test_a_file_larger_than_a_cache_is_placed_in_chunks",
]


def floors() -> list[str]:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = declared["project"]
    wanted = declared["build-system"]["requires"] + project["dependencies"]
    wanted += [each for extra in EXTRAS for each in project["optional-dependencies"][extra]]
    if unbounded := [each for each in wanted if ">=" not in each]:
        sys.exit(f"these have no floor: {', '.join(unbounded)}")
    return [each.replace(">=", "==") for each in wanted]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        environment = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
        # Compiling only what the tests import, and that once, takes a fraction of the time.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        install = ["pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
        for words in [
            [*install, *floors(), *TOOLS],
            [*install, "--no-deps", "--no-build-isolation", "."],
            ["pytest", "-q", "-n", "2", *TESTS],
        ]:
            command = [f"{folder}/bin/python", "-m", *words]
            if status := subprocess.run(command, cwd=ROOT, env=environment).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
