"""Runs the commands in the docs.

A `console` block runs as it stands, and must print what it shows. Of an `sh` block, each milkweed
command runs with small stand-ins for the cluster's paths, its launcher and the training program.
"""

import json
import re
import shlex

import pytest
from manual import PAGES, ROOT, S3_PAGE, fenced, path_with
from testbed import free_port, workload

# tests/sources/objects and tests/launchers run these two whole.
OTHER_PAGES = [page for page in PAGES if page not in (S3_PAGE, ROOT / "docs/recipes.md")]


def blocks(language, pages=PAGES):
    return [pytest.param(block, id=page.stem) for page in pages for block in fenced(page, language)]


@pytest.fixture
def shell(cluster):
    home = cluster.folder / "home"
    (home / "data/sub").mkdir(parents=True)
    (home / "models").mkdir()
    (home / "data/a").write_text("alpha\n")
    (home / "data/sub/b").write_text("bravo\n")
    (home / "data/a").chmod(0o644)
    env = {"PATH": path_with(cluster.folder), "MILKWEED_CACHE": f"{cluster.cache()}:1G"}
    return lambda line: cluster.start(
        ["bash", "-eo", "pipefail", "-c", line], env, cwd=home
    ).finish()


@pytest.mark.parametrize("block", blocks("console"))
def test_an_example_prints_what_it_shows(shell, block):
    for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        assert shell(line) == shown.strip()


@pytest.mark.parametrize(
    "block", [block for block in blocks("sh", OTHER_PAGES) if "milkweed " in block.values[0]]
)
def test_a_command_runs(shell, shards, block):
    train = shlex.join(map(str, workload(shards)))
    for line in re.sub(r'"\$\(.*\)"', "2", block.replace("\\\n", " ")).splitlines():
        if not (
            found := re.search(
                r"\bmilkweed (run|stage|status|clean|trace|report|bench)\b[^#&|;]*", line
            )
        ):
            continue
        words, _, command = found[0].partition(" -- ")
        assert not re.search("(s3|gs|az)://", words), "there is no server here for it to reach"
        if "=/lustre/imagenet.tar" in words:
            shell(f"tar -C {shards} -cf set.tar .; milkweed run --pool pool at=set.tar -- ls at")
            continue
        words = words.replace("$VIRTUAL_ENV", "data").replace("$HF_HOME", "models")
        if "$" in words:  # tests/launchers runs these for real
            words = re.sub(r"\$\w+|\$\{\w+\}", "2", words) + " --dry-run"
        words = re.sub(r"(--cache|--pool|--stats|--log)[ =]/", r"\1 ", words)
        words = re.sub(r"(?<= )/[\w/.-]+", str(shards), words)
        if "export MILKWEED_SECRET=" in block:
            here = f"tcp://127.0.0.1:{free_port()} --listen 127.0.0.1"
            words = "MILKWEED_SECRET=secret " + re.sub(r"tcp://\S+", here, words)
        if "MONARCH_CONFIGS_PATH=" in line:
            shape = {"type": "file_system", "subtype": "posix", "prefix": str(shards)}
            config = json.dumps({"data_plane": {"hierarchy": [shape]}})
            shell(f"echo {shlex.quote(config)} >placement.yaml")
            words = f"MONARCH_CONFIGS_PATH=placement.yaml {words}"
        if found[1] == "report":
            pytest.importorskip("polars")
            for directory in re.findall(r"^ (\w[\w-]*)", words.removeprefix("milkweed report")):
                shell(f"[ -e {directory} ] || milkweed trace -o {directory} {shards} -- {train}")
        alone = " --join-timeout 0 --listen 127.0.0.1" if "--nodes" in words else ""
        shell(words + alone + (f" -- {train}" if command else ""))


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
                ], page
