"""What later releases must keep. Add to these lists; never take from them."""

import json
import subprocess
import sys

import click
import pytest
from testbed import MILKWEED, workload

from milkweed import __version__
from milkweed.cli.group import milkweed
from milkweed.config.options import OPTIONS

POOL = "--cache --pool --nodes --join-timeout --listen --encrypt --include --exclude --config --dry-run"
JOB = f"{POOL} --share --memory --linger --stats --log --quiet --strict --immutable"
FLAGS = {
    "run": f"{JOB} --trace",
    "stage": JOB,
    "status": "--cache --pool --config --json --watch",
    "clean": "--cache --pool --config --dry-run --all-users --older-than",
    "bench": POOL,
    "trace": "-o --output --all --limit --buffer --node",
    "report": "-o --output --format --timeline --cache-size --memory --under",
}
COUNTERS = """
    bytes_from_source bytes_from_peers bytes_from_node bytes_to_peers requests_from_peers
    reads_from_node reads_from_peers reads_from_source stats_from_catalog listings_from_catalog
    bypassed_opened_for_writing bypassed_changed bypassed_not_in_catalog bypassed_not_ready
    bypassed_fault bypassed_pool_full bypassed_not_by_read bypassed_journaled
    bypassed_other_mount bypassed_library bypassed_peers_slower bypassed_in_memory
    bytes_read bytes_bypassed bypassed_small opens_from_catalog own_metadata_calls
    bytes_of_small_files bytes_of_large_files
"""


def output(*words, **options):
    return subprocess.check_output([*MILKWEED, *words], text=True, **options)


@pytest.mark.parametrize("name", FLAGS)
def test_commands_and_options(name):
    command = milkweed.get_command(click.Context(milkweed), name)
    flags = {flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
    assert flags == set(FLAGS[name].split())
    assert f"Usage: milkweed {name}" in output(name, "--help")


def test_each_option_of_run_has_its_variable():
    expected = {"MILKWEED" + flag[1:].upper().replace("-", "_") for flag in FLAGS["run"].split()}
    assert {option.variable for option in OPTIONS.values()} == expected


def test_counters_and_status_fields(cluster, shards):
    cluster.node(shards, workload(shards)).finish()
    assert set(cluster.stats()) == set(COUNTERS.split())
    cluster.puppets(shards, 1)
    status = json.loads(output("status", "--json", "--cache", cluster.cache()))
    assert set(status["caches"][0]) == {
        "path",
        "datasets",
        "copies",
        "bytes",
        "last_used",
        "in_use",
        "is_temporary",
    }
    assert set(status["jobs"][0]) == {"datasets", "tiers", "nodes", "state", "hit_rate", "counters"}


def test_the_ray_interface():
    pytest.importorskip("ray")
    from milkweed import ray

    assert ray.__all__ == ["Cache"]
    assert {name for name in dir(ray.Cache) if not name.startswith("_")} == set()


def test_version_and_completion():
    assert output("--version") == f"milkweed {__version__}\n"
    asked = {
        "_MILKWEED_COMPLETE": "bash_complete",
        "COMP_WORDS": "milkweed run --j",
        "COMP_CWORD": "2",
    }
    assert output(env=asked) == "plain,--join-timeout\n"


@pytest.mark.parametrize(
    "line", ["run da", "stage --cache da", "trace -o da", "run data -- cat da"]
)
def test_the_shell_is_left_to_complete_paths(line):
    asked = {
        "_MILKWEED_COMPLETE": "bash_complete",
        "COMP_WORDS": f"milkweed {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert output(env=asked) == "file,da\n"


def test_importing_the_ray_interface_without_ray_names_the_extra():
    code = "import sys; sys.modules['ray'] = None; import milkweed.ray; milkweed.ray.Cache()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: milkweed.ray needs the ray extra" in done.stderr


def test_run_starts_without_the_heavy_imports():
    code = "import sys, milkweed.cli.run, milkweed.run.job; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "yaml", "psutil", "msgspec", "asyncio"} & set(loaded)


def test_neither_run_nor_its_agent_loads_what_only_other_commands_need():
    code = (
        "import sys, milkweed.cli.run, milkweed.run.job, milkweed.agent.node; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    others = ("trac", "stag", "bench", "objects", "simulation", "inventory")
    assert not [name for name in loaded if "milkweed" in name and any(w in name for w in others)]
