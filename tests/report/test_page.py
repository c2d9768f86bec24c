"""`milkweed report`, and its page in a real browser."""

import json
import os
import shutil
import subprocess

import pytest
from testbed import HERE, make_dataset, python, wait_until
from traced_jobs import milkweed, needs, record, workload_commands

pytestmark = needs("polars", "plotly", "jinja2")
STORED = HERE / "tracing/format/version-1"
MARKUP = '<img src=x onerror="window.ran=1"><!--<script>&amp;'


@pytest.fixture
def open_report(chromium, make_report):
    def open_it(*words):
        path, done = make_report(*words)
        return chromium.open(path), done

    return open_it


def test_the_page_leads_with_the_verdict_and_draws_every_read(open_report):
    page, done = open_report(STORED)

    assert page.one("h1") in done.stdout
    assert len(page.each("[aria-label^=Which] .scatterlayer .point")) == 24
    assert "stall" not in page.one("", "e.innerText").lower()


def test_names_are_shown_and_never_run(open_report, tmp_path):
    (data := tmp_path / "data" / f"{MARKUP}<" / "script>").mkdir(parents=True)
    (data / os.fsdecode(b"<b>\xe9\x1b[2J")).write_text("content")
    command = python(
        "import pathlib, sys; next(pathlib.Path(sys.argv[1]).iterdir()).read_text()", data
    )
    record(data, trace := tmp_path / MARKUP, command)

    page, done = open_report(trace)

    assert f"{MARKUP}</script>/<b>\\xe9\\x1b[2J" in page.one("", "e.innerText")
    page.each("[aria-label^=Which]", "Plotly.Fx.hover(e, [{curveNumber: 0, pointNumber: 0}])")
    assert "</script>/<b>\\xe9\\x1b[2J" in page.one(".hovertext")
    assert page.run("return window.ran") is None
    assert "\x1b" not in done.stdout


def test_traces_are_compared_and_each_has_its_view(open_report, tmp_path):
    data = make_dataset(tmp_path / "data", 40, 1000)
    for nodes in (1, 10):
        commands = workload_commands(data, tmp_path, "reshuffled-shard", nodes)
        record(data, tmp_path / f"on-{nodes}", *commands)
    (tmp_path / "on-10" / "timelines").mkdir()
    for rank in (0, 1):
        events = [
            {"ph": "X", "cat": "user_annotation", "name": name, "ts": start, "dur": 100}
            for name, start in [("enumerate(DataLoader)", 0), ("gloo:all_reduce", 300)]
        ]
        profile = json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events})
        (tmp_path / "on-10" / "timelines" / f"{rank}.json").write_text(profile)

    page, _ = open_report(tmp_path / "on-1", tmp_path / "on-10")

    assert "scaling efficiency" in page.one("h1")
    assert {"start-up", "first epoch", "later epochs", "from peers"} <= set(page.each("th"))
    page.driver.find_element("link text", "on-10").click()
    wait_until(lambda: page.each("", "e.id") == ["trace-2"], "the view")
    assert page.one("h1") == "Training waits for input 25% of the time."
    assert "clock does not match the trace's" in page.one("", "e.innerText")


def test_a_job_that_read_nothing_has_a_page(open_report, tmp_path):
    record(HERE, tmp_path / "trace", ["ls", "-l", HERE])

    page, _ = open_report(tmp_path / "trace")

    assert "nothing was read" in page.each(".lead")[0]


def test_a_damaged_trace_says_so_in_the_page_and_on_stderr(open_report, tmp_path):
    shutil.copytree(STORED, tmp_path / "trace")
    os.truncate(min(tmp_path.glob("trace/*/calls.bin")), 9000)

    page, done = open_report(tmp_path / "trace")

    assert "cut short" in done.stderr
    assert "cut short" in page.one(".warning")


def test_the_findings_come_as_json(tmp_path):
    milkweed("report", STORED, "--format", "json", "--cache-size", "1M", "-o", tmp_path / "out")

    (found,) = json.loads((tmp_path / "out").read_text())["traces"]
    assert found["traffic"]["bytes_by_tier"] == {"source": 24_000, "peer": 0, "local": 0}
    saved = pytest.approx(0.75)
    assert found["savings"]["asked"] == [
        {"cache_bytes": 1 << 20, "saved": saved, "saved_without_memory": saved, "seconds": None}
    ]
    epochs = found["pattern"]["epochs"]
    assert [(epoch["bytes"], epoch["from_source"]) for epoch in epochs] == [(12_000, 1)] * 2
    assert found["bytes_from_source"] == 24_000
    assert found["points"] == []  # These are only drawn, but programs may count on the field.


def test_with_all_the_interpreter_s_own_files_are_not_judged(tmp_path):
    data = make_dataset(tmp_path / "data", 5, 1000)
    record(
        data,
        tmp_path / "trace",
        *workload_commands(data, tmp_path, "own-order", 1),
        everywhere=True,
    )

    assert "from 5 files" in milkweed("report", tmp_path / "trace").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "does not exist"),
        (["."], "neither a milkweed trace"),
        ([next(STORED.glob("example-*"))], "one part of a trace"),
        ([__file__], "nor a log"),
        ([STORED, "-o", "absent/report.html"], "cannot write"),
        ([STORED, "--format", "parquet", "-o", "absent/calls"], "cannot write"),
        ([STORED, "--cache-size", "lots"], "not a size"),
        ([STORED, "--under", "/elsewhere"], "no calls on /elsewhere"),
        ([STORED, STORED, "--format", "parquet"], "one whole trace"),
    ],
)
def test_mistakes_are_named(tmp_path, words, cause):
    done = milkweed("report", *words, cwd=tmp_path)

    assert done.returncode == 2
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1


def test_the_summary_fits_the_terminal_s_encoding(tmp_path):
    latin = os.environ | {"PYTHONIOENCODING": "latin-1"}
    done = milkweed("report", STORED, "-o", tmp_path / "page.html", env=latin)

    assert (done.returncode, done.stderr) == (0, "")


def test_timelines_that_were_never_written_cost_only_a_warning(tmp_path):
    trace = shutil.copytree(STORED, tmp_path / "trace")
    (trace / "timelines").mkdir()
    done = milkweed("report", trace, "--format", "json")

    assert done.returncode == 0
    assert "the timelines are left out" in done.stderr


def test_a_log_with_an_absurd_number_is_refused(tmp_path):
    line = '{"sys_call_name": "open", "timestamp": 1e999, "path": "/a", "result": 3, "pid": 1}'
    (tmp_path / "log.json").write_text(line)

    assert "nor a log" in milkweed("report", tmp_path / "log.json").stderr


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['polars'] = None; from milkweed.cli import main; main()"
    done = subprocess.run(python(code, "report", STORED), capture_output=True, text=True)

    assert "polars" in done.stderr
    assert "needs the report extra" in done.stderr
