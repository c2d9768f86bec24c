"""Each epoch's time and bytes, for calls whose times are written down here."""

import pytest
from traced_jobs import needs

pl = pytest.importorskip("polars")
from milkweed.report import analysis  # noqa: E402
from milkweed.report.comparison import compare  # noqa: E402
from milkweed.report.model import EVENT_SCHEMA, Trace  # noqa: E402
from milkweed.tracing.format.layout import CALLS, NO_RANK, ORIGINS  # noqa: E402
from milkweed.tracing.format.manifest import Manifest  # noqa: E402

pytestmark = needs("plotly")
FILES, SIZE, MS, BEGAN = 25, 1000, 10**6, 10**18
QUICK = [("local", 10)] * FILES
# The source gives one file of 25, which takes 440 ms of the epoch's 1,000.
ONE_SLOW = [("agent", 440), *[("peer", 20)] * 16, *[("local", 30)] * 8]


@pytest.fixture
def analysed(monkeypatch, tmp_path):
    """Gives a function that takes each node's epochs, as who served each file in how many ms.

    A file that is None is not read in that epoch.
    """

    def analyse(*nodes):
        rows = []
        for part, epochs in enumerate(nodes):
            now = BEGAN + 100 * MS
            files = [each for epoch in epochs for each in enumerate(epoch) if each[1]]
            for file, (origin, took) in files:
                who = {"part": part, "file": file, "opening": len(rows), "rank": NO_RANK}
                who = dict.fromkeys(EVENT_SCHEMA, 0) | who | {"origin": ORIGINS[origin]}
                # With the cache, it is the open that waits.
                rows.append(who | {"call": CALLS["open"], "start": now, "duration": took * MS})
                now += took * MS
                rows.append(
                    who | {"call": CALLS["read"], "start": now, "size": SIZE, "result": SIZE}
                )
                now += 1
        parts = [Manifest(1, f"node{n}", cache_bytes=0, started=BEGAN) for n in range(len(nodes))]
        paths = pl.Series("path", [f"/data/{file}" for file in range(2 * FILES)])
        trace = Trace("job", pl.DataFrame(rows, EVENT_SCHEMA), paths, parts)
        monkeypatch.setattr(analysis, "read_trace", lambda _: trace)
        return analysis.analyse(tmp_path, analysis.ReportOptions())

    return analyse


def test_waiting_for_the_source_is_a_share_of_time(analysed):
    _, slow, quick = analysed(*[[QUICK, ONE_SLOW, QUICK]] * 2).pattern.epochs

    assert (slow.seconds, quick.seconds) == pytest.approx((1, 0.25), rel=1e-4)
    assert slow.bytes_by_tier == {"source": 2 * SIZE, "peer": 32 * SIZE, "local": 16 * SIZE}
    assert slow.share_of_time(slow.source_seconds) == pytest.approx(0.44, rel=1e-4)
    assert quick.source_seconds == 0


def test_a_comparison_names_the_source_by_its_time_however_few_its_bytes(analysed):
    runs = compare([analysed([QUICK, QUICK]), analysed([QUICK, ONE_SLOW])]).runs

    assert "it spent 44% on the source (for 4% of the bytes), 32% on" in runs[1].reasons[0]


def test_nodes_that_are_out_of_step_each_have_their_own_epochs(analysed):
    job = analysed([QUICK] * 3, [[("direct", 40)] * FILES] * 3)

    epochs = job.pattern.epochs
    assert [epoch.bytes_by_tier["local"] for epoch in epochs] == [FILES * SIZE] * 3
    assert [epoch.bytes_by_tier["source"] for epoch in epochs] == [FILES * SIZE] * 3
    assert sum(epoch.seconds for epoch in epochs) == pytest.approx(job.reading_seconds)
    assert job.phases[1].bytes_by_tier == epochs[0].bytes_by_tier
    assert job.all_epochs.bytes == job.traffic.bytes
    blocked = job.all_epochs.share_of_time(job.all_epochs.blocked_seconds)
    assert blocked == pytest.approx(job.blocking.share)


def test_files_that_are_read_only_at_the_end_belong_to_the_last_epoch(analysed):
    validation = [None] * FILES + QUICK[:10]

    epochs = analysed([QUICK, QUICK, QUICK, validation]).pattern.epochs

    assert [epoch.bytes for epoch in epochs] == [25_000, 25_000, 35_000]


def test_a_file_that_is_looked_at_in_advance_makes_no_epoch_and_shifts_none_far(analysed):
    epochs = analysed([QUICK[:1], QUICK, QUICK, QUICK]).pattern.epochs

    assert [epoch.bytes for epoch in epochs] == pytest.approx([25_000] * 3, abs=SIZE)
