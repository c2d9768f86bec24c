"""Real slurmctld, slurmd and munged. milkweed gets no option but where a test says so."""

import json
import re
import shlex

import pytest
from launchers.simulated import READER, cached_reader, digests, need
from testbed import reads_in, wait_until


def submit(slurm, output, words, *options):
    script = shlex.join(map(str, words))
    options = ["--parsable", "--open-mode=append", f"--output={output}", *options]
    output.touch()
    return slurm.run("sbatch", *options, f"--wrap={script}").stdout.strip()


def wait_for_lines(output, start, count):
    def lines():
        return [line for line in output.read_text().splitlines() if line.startswith(start)]

    wait_until(lambda: len(lines()) >= count, f"{count} lines of {start!r} in {output}")


def wait_for_a_clean_end(slurm):
    wait_until(lambda: not slurm.run("squeue", "--noheader").stdout, "the job to end")
    wait_until(lambda: not slurm.processes("milkweed"), "milkweed's processes to end", 20)


def read_then(files, script):
    return ["srun", "milkweed", "run", files, "--", "sh", "-c", f"{READER} {files}; {script}"]


@pytest.mark.parametrize("tasks", [1, 2])
def test_the_bare_command_reads_each_file_once(slurm, files, read_once, tasks):
    expected = digests(files, 3 * tasks)
    with read_once(files):
        job = slurm.run("srun", "-N3", f"--ntasks-per-node={tasks}", *cached_reader(files))
    assert job.stdout.split() == expected
    wait_for_a_clean_end(slurm)


def test_steps_of_different_sizes_find_the_copies_of_earlier_ones(slurm, files, read_once):
    step = shlex.join(map(str, cached_reader(files)))
    steps, expected = f"srun -N2 -n4 {step}; srun {step}", digests(files, 10)
    with read_once(files):
        job = slurm.run("salloc", "-N3", "-n6", "--ntasks-per-node=2", "sh", "-ec", steps)
    assert job.stdout.split() == expected


@pytest.mark.parametrize(
    "shell",
    ["salloc -N3", "salloc -N3 srun --interactive --preserve-env --pty", "srun -N3 --pty"],
    ids=["salloc", "salloc-on-a-node", "srun-pty"],
)
def test_in_an_interactive_shell_only_srun_makes_a_pool(slurm, files, tmp_path, read_once, shell):
    need("script")
    alone = f"milkweed run --dry-run {files} >{tmp_path}/alone 2>&1"
    step = f"srun --overlap {shlex.join(map(str, cached_reader(files)))} >{tmp_path}/step"
    (tmp_path / "typed").write_text(f"{alone}; {step}; exit\n")
    expected = digests(files, 3)
    with read_once(files):
        slurm.run("sh", "-c", f"script -qec '{shell} bash --norc' /dev/null <{tmp_path}/typed")
    assert (tmp_path / "step").read_text().split() == expected
    choices = (tmp_path / "alone").read_text()
    assert re.search(r"^nodes +1 ", choices, re.MULTILINE)
    assert "srun milkweed run DATASET" in choices
    wait_for_a_clean_end(slurm)


def test_a_step_with_a_terminal_is_one_pool(slurm, files, tmp_path, read_once):
    need("script")
    (digest,), output = digests(files, 1), tmp_path / "out"
    # srun shows only the first task's output, and ends the step with it.
    overlap = f"until [ $(wc -l <{output}) = 3 ]; do sleep 0.1; done"
    words = ["srun", "-N3", "--pty", "milkweed", "run", files, "--", "sh", "-c"]
    step = shlex.join(map(str, [*words, f"{READER} {files} >>{output}; {overlap}"]))
    with read_once(files):
        slurm.run("script", "-qec", step, "/dev/null")
    assert output.read_text().split() == [digest] * 3
    wait_for_a_clean_end(slurm)


def test_the_elements_of_an_array_share_across_nodes(slurm, files, tmp_path):
    """An element takes a whole node, and the first three wait for each other, as long jobs overlap."""
    output, (digest,) = tmp_path / "out", digests(files, 1)
    overlap = f"until [ $(grep -c {digest} {output}) -ge 3 ]; do sleep 0.1; done"
    words = ["milkweed", "run", files, "--", "sh", "-c", f"hostname; {READER} {files}; {overlap}"]
    with reads_in(files) as opens:
        submit(slurm, output, words, "--array=0-11%3", "--exclusive")
        wait_for_lines(output, digest, 12)
        wait_for_a_clean_end(slurm)
    assert {"node1", "node2", "node3"} <= set(output.read_text().split())
    print(f"{opens.total()} opens of {len(opens)} files")
    assert opens.total() <= 1.1 * len(opens)  # the nodes' own disks alone would make three passes


@pytest.mark.parametrize("inner", [[], ["srun"]], ids=["alone", "around-srun"])
def test_a_batch_script_waits_for_nobody(slurm, files, tmp_path, inner):
    output, (digest,) = tmp_path / "out", digests(files, 1)
    stats = tmp_path / "stats.json"
    words = ["milkweed", "run", "--join-timeout=9999", f"--stats={stats}", files, "--"]
    submit(slurm, output, [*words, *inner, READER, files], "-N3")
    wait_for_a_clean_end(slurm)
    assert output.read_text().count(digest) == (3 if inner else 1)
    assert "milkweed run DATASET -- COMMAND" in output.read_text()
    size = sum(file.stat().st_size for file in files.glob("*/*"))
    assert json.loads(stats.read_text())["bytes_from_source"] == size


def test_a_job_submitted_from_a_step_is_not_taken_for_that_step(slurm, files, tmp_path):
    submit_one = f"sbatch -N1 -o {tmp_path}/out --wrap 'milkweed run --dry-run {files}'"
    slurm.run("srun", "-N3", "sh", "-c", f"[ $SLURM_PROCID != 0 ] || {submit_one}")
    wait_for_a_clean_end(slurm)
    assert re.search(r"^nodes +1 ", (tmp_path / "out").read_text(), re.MULTILINE)


def test_scancel_leaves_no_process(slurm, files, tmp_path):
    output = tmp_path / "out"
    script = "echo waiting; sleep 999"
    job = submit(slurm, output, read_then(files, script), "-N3", "--ntasks-per-node=2")
    wait_for_lines(output, "waiting", 6)
    assert len(slurm.processes("milkweed")) > 6
    slurm.run("scancel", job)
    wait_for_a_clean_end(slurm)
    assert "Traceback" not in output.read_text()


def test_a_killed_step_leaves_no_process(slurm, files, tmp_path):
    output = tmp_path / "out"
    job = submit(slurm, output, read_then(files, "echo waiting; sleep 999"), "-N3")
    wait_for_lines(output, "waiting", 3)
    slurm.run("scancel", "--signal=KILL", f"{job}.0")
    wait_for_a_clean_end(slurm)


def test_a_warning_signal_reaches_the_command_and_spares_the_cache(
    slurm, files, tmp_path, read_once
):
    output, (digest,) = tmp_path / "out", digests(files, 1)
    script = "trap 'warned=1' USR1; echo waiting; until [ $warned ]; do sleep 0.1; done"
    with read_once(files):
        job = submit(slurm, output, read_then(files, f"{script}; {READER} {files}"), "-N3")
        wait_for_lines(output, "waiting", 3)
        slurm.run("scancel", "--signal=USR1", job)
        wait_for_a_clean_end(slurm)
    assert output.read_text().count(digest) == 6
    assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job).stdout


def test_a_requeued_job_starts_warm(slurm, files, tmp_path, read_once):
    output, (digest,) = tmp_path / "out", digests(files, 1)
    script = '[ "$SLURM_RESTART_COUNT" ] || { echo waiting; sleep 999; }'
    with read_once(files):
        job = submit(slurm, output, read_then(files, script), "-N3", "--requeue")
        wait_for_lines(output, "waiting", 3)
        slurm.run("scontrol", "requeue", job)
        wait_for_a_clean_end(slurm)
    assert output.read_text().count(digest) == 6
    assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job).stdout
