import os
import re
import subprocess
import sys

import pytest

from milkweed.config.options import OPTIONS


def milkweed_run(*words, python=(), before=()):
    command = [*before, sys.executable, *python, "-m", "milkweed", "run", *map(str, words)]
    return subprocess.run(command, capture_output=True, errors="surrogateescape", timeout=60)


def table(result):
    assert result.returncode == 0, result.stderr
    return [tuple(re.split(r"  +", line)) for line in result.stdout.splitlines()]


def test_a_dry_run_gives_each_choice_and_its_origin_and_does_nothing(data, tmp_path, export):
    export(MILKWEED_LINGER=5)
    (tmp_path / "job.toml").write_text('memory = "1.5G"')
    before = set(tmp_path.rglob("*"))
    words = ["--dry-run", "--cache=fast:1G", "--cache=slow:2T", "--config=job.toml", "data"]
    rows = table(milkweed_run(*words, "--", "touch", "ran"))
    assert {
        ("dataset", str(data), "the command line"),
        ("cache", f"{tmp_path}/fast:1 GiB", "--cache"),
        ("cache", f"{tmp_path}/slow:2 TiB", "--cache"),
        ("memory", "1.5 GiB", f"memory in {tmp_path}/job.toml"),
        ("linger", "5", "MILKWEED_LINGER"),
        ("join-timeout", "60", "default"),
        ("nodes", "1", "no launcher"),
    } <= set(rows)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("ending", [[], ["--"]])
def test_a_dry_run_by_its_variable_needs_no_command_either(data, export, ending):
    export(MILKWEED_DRY_RUN=1)
    assert ("dataset", str(data), "the command line") in table(milkweed_run(data, *ending))


def test_options_after_the_dashes_are_the_commands(data):
    rows = table(milkweed_run("--dry-run", data, "--", "train", "--nodes", "x", "--", "--help"))
    assert ("nodes", "1", "no launcher") in rows


def test_datasets_are_directories_files_or_buckets(data, tmp_path):
    (tmp_path / "a=b.h5").touch()
    rows = table(milkweed_run("--dry-run", "data/", "./data", "a=b.h5", "new=s3://bucket/x=1"))
    assert [value for name, value, _ in rows if name == "dataset"] == [
        str(data),
        f"{tmp_path}/a=b.h5",
        f"{tmp_path}/new=s3://bucket/x=1",
    ]


def test_a_relative_dataset_keeps_the_links_of_the_working_directory(data, tmp_path, export):
    (tmp_path / "link").symlink_to(tmp_path)
    export(PWD=tmp_path / "link")
    assert table(milkweed_run("--dry-run", "data"))[0][1] == f"{tmp_path}/link/data"


def test_a_dry_run_shows_a_name_that_is_not_utf_8(tmp_path, export):
    export(PYTHONIOENCODING="utf-8:strict")
    (data := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    assert table(milkweed_run("--dry-run", data))[0][1] == f"{tmp_path}/caf\\xe9"


def test_a_dry_run_warns_of_a_tier_that_cannot_be_made(data, tmp_path):
    (tmp_path / "file").touch()
    result = milkweed_run("--dry-run", "--cache=file/below:1G", data)
    assert result.stderr == f"milkweed: --cache: {tmp_path}/file is not a writable directory\n"


def test_a_small_dev_shm_leaves_the_default_memory_alone(data, export, unshared):
    export(SLURM_MEM_PER_NODE=160)
    small = [*unshared, "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "-"]
    rows = table(milkweed_run("--dry-run", data, before=small))
    assert ("memory", "10 MiB", "a share of the job's 160 MiB") in rows


def test_a_launcher_s_variable_with_endless_digits_is_ignored(data, export):
    export(SLURM_MEM_PER_NODE="9" * 5000)
    assert ("dataset", str(data), "the command line") in table(milkweed_run("--dry-run", data))


def test_each_node_can_have_its_own_output_file(data, tmp_path):
    rows = table(milkweed_run("--dry-run", "--stats", "{host}.json", data))
    assert ("stats", f"{tmp_path}/{os.uname().nodename}.json", "--stats") in rows


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data echo ran", "comes after `--`"),
        ("data --", "no command"),
        ("nowhere -- echo ran", "nowhere: No such file"),
        ("/dev/null -- echo ran", "neither a directory nor"),
        ("s3://bucket/x -- echo ran", "DIR=s3://bucket/x"),
        ("x=s3:///x -- echo ran", "bucket's name"),
        ("x=ftp://bucket -- echo ran", "DIR=s3://"),
        ("--cache c:12Q data -- echo ran", "--cache: '12Q'"),
        ("--cache c:150% data -- echo ran", "between 0% and 100%"),
        ("--cache :1G data -- echo ran", "not a path"),
        ("--cache 110G data -- echo ran", "DIR:110G"),
        ("--cache data/c data -- echo ran", "within the dataset"),
        ("--cache c:1G --cache c:2G data -- echo ran", "given twice"),
        ("--nodes 0 data -- echo ran", "--nodes: '0'"),
        ("--nodes 99999999999999999999 data -- echo ran", "nine digits"),
        ("--linger nan data -- echo ran", "--linger: 'nan'"),
        ("--join-timeout inf data -- echo ran", "--join-timeout: 'inf'"),
        pytest.param(f"--memory {'9' * 5000} data -- echo ran", "too many digits", id="digits"),
        (
            " ".join(f"--cache c{n}" for n in range(9)) + " data -- echo ran",
            "8 cache directories, not 9",
        ),
        ("--listen 0.0.0.0 data -- echo ran", "peers cannot connect"),
        ("--pool /etc/passwd data -- echo ran", "not a directory"),
        ("--stats no/such.json data -- echo ran", "there is no directory"),
        ("--config absent.toml data -- echo ran", "absent.toml: cannot read"),
        ("--cahce c data -- echo ran", "--cahce"),
    ],
)
def test_a_mistake_is_one_line_and_nothing_runs(data, words, cause):
    result = milkweed_run(*words.split())
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("milkweed: ")
    assert cause in line


def test_help_has_every_option():
    text = milkweed_run("--help").stdout
    assert [option.flag for option in OPTIONS.values() if option.flag not in text] == []


def test_resolving_imports_nothing_heavy(data):
    log = milkweed_run("--dry-run", data, python=["-X", "importtime"]).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    assert not imported & {"asyncio", "numpy", "psutil", "tomllib", "yaml"}
