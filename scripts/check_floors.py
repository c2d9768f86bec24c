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
    "tests/catalog",
    "tests/config/test_command_line.py",
    "tests/config/test_limits.py",
    "tests/config/test_monarch.py",
    "tests/run/test_wrapping.py::test_long_work_shows_progress",
    "tests/sources/objects/test_credentials.py::test_another_region_behind_a_private_authority",
    "tests/sources/objects/test_credentials.py::test_expiring_credentials_are_renewed",
    "tests/sources/objects/test_credentials.py::test_the_endpoint_for_s3_overrules_the_general_one",
    "tests/sources/objects/test_quirks.py",
    "tests/sources/objects/test_reading.py::test_four_nodes_and_three_epochs_download_each_object_once",
    "tests/tracing/format",
    "tests/tracing/record/test_command.py::test_the_node_and_its_gpus_are_sampled",
    "tests/tracing/report/test_damage.py::test_seeded_damage_gives_a_report_or_a_refusal[0]",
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
        install = ["pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
        for words in [
            [*install, *floors(), *TOOLS],
            [*install, "--no-deps", "--no-build-isolation", "."],
            ["pytest", "-q", "-n", "3", *TESTS],
        ]:
            command = [f"{folder}/bin/python", "-m", *words]
            if status := subprocess.run(command, cwd=ROOT, env=environment).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
