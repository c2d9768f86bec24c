"""The page in use, in real browsers: its figures, zooming, hiding, touch, width and theme.

The tests share a page. It compares four nodes that read three epochs without the cache,
the same with a cache that is too small, and a PyTorch job with its timelines.
"""

import itertools
import json
import re
import sys
from pathlib import Path

import pytest
from testbed import KIB, MIB, make_dataset, wait_until
from traced_jobs import analysed, needs, on_loopback, record, run_cached, workload_commands

pytestmark = needs("polars", "plotly", "jinja2", "torch")
BEFORE, AFTER, TRAINING = "trace-1", "trace-2", "trace-3"
READS, THROUGHPUT, BLOCKED, CPU, TIMELINE, BY_RANK, SIZES = [
    f".chart[aria-label^='{title}']"
    for title in ("Which", "Throughput", "Blocked in", "CPU", "Timeline", "Where each", "Bytes")
]
OVER_TIME = f".over-time .chart:not({BY_RANK})"
ACROSS = [(0.3, 0.5), (0.4, 0.5), (0.5, 0.5), (0.6, 0.5)]
UPWARDS = [(0.5, 0.95), (0.52, 0.7), (0.54, 0.4), (0.56, 0.05)]
# This lists the labels of a chart that overlap another, or reach outside the chart.
UNREADABLE = """(() => {
    const whole = e.getBoundingClientRect();
    const texts = [...e.querySelectorAll("text")]
        .filter(text => text.textContent && getComputedStyle(text).opacity != 0);
    const boxes = texts.map(text => [text.textContent, text.getBoundingClientRect()])
        .filter(([, box]) => box.width);
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
    return boxes.filter(([, a], at) => a.left < whole.left - 1 || a.right > whole.right + 1
        || boxes.slice(at + 1).some(([, b]) => overlap(a, b))).map(([text]) => text);
})()"""


@pytest.fixture(scope="module")
def pytorch_trace(tmp_path_factory):
    """A trace of delayed_training.py on two ranks, with the timelines that PyTorch wrote."""
    scratch = tmp_path_factory.mktemp("pytorch")
    data, timelines = make_dataset(scratch / "data", 24, 1000), scratch / "training/timelines"
    timelines.mkdir(parents=True)
    job = [sys.executable, Path(__file__).with_name("delayed_training.py"), data, timelines]
    both_ranks = ["sh", "-c", 'RANK=1 "$@" & RANK=0 "$@" && wait $!', "-"]
    record(data, timelines.parent, [*on_loopback(), *both_ranks, *job])
    return timelines.parent


@pytest.fixture(scope="module")
def report(tmp_path_factory, make_report, pytorch_trace):
    scratch = tmp_path_factory.mktemp("four")
    data = make_dataset(scratch / "data", 32, 256 * KIB, per_folder=1)
    commands = workload_commands(data, scratch, "own-order", 4)
    record(data, scratch / "before", *commands, memory=128 * MIB)
    run_cached(data, scratch, workload_commands(data, scratch, "own-order", 4), "1M", "512K")
    return make_report(scratch / "before", scratch / "cached", pytorch_trace)[0]


def ranges(page):
    return page.each(OVER_TIME, "e.layout.xaxis.range")


def are_alike(values):
    return all(value == values[0] for value in values)


def labels(page, chart):
    """Returns the labels of a chart's lanes, from the top down."""
    found = page.each(f"{chart} .ytick text", "[e.getBoundingClientRect().top, e.textContent]")
    return [text for _, text in sorted(found)]


def total(page, chart):
    return page.one(chart, "e.data[0].y.reduce((a, b) => a + b)")


def can_reset(page):
    return not page.one(".reset", "e.disabled")


def zoom(page, chart, pointer="mouse"):
    before = ranges(page)[-1]
    page.drag(f"{chart} .nsewdrag", *ACROSS, pointer=pointer)
    wait_until(lambda: ranges(page)[-1] != before, "a zoom")


def hide(page, number):
    page.click(f".readers button:nth-child({number + 1})")


def mebibytes(text):
    amount, unit = text.split()
    return float(amount) * {"B": 1, "KiB": KIB, "MiB": MIB}[unit] / MIB


def test_the_delays_of_a_pytorch_job_are_recovered_within_a_tenth(pytorch_trace):
    from milkweed.report.verdict import judge

    found = analysed(pytorch_trace)

    assert found.split.is_aligned
    assert [found.readers[rank.reader] for rank in found.split.ranks] == ["rank 0", "rank 1"]
    # Rank 1 comes last to each all-reduce, so its time there is too short to compare.
    long_enough = [["input", "compute", "communication"], ["input", "compute"]]
    for rank, activities in zip(found.split.ranks, long_enough, strict=True):
        clock = json.loads((pytorch_trace / f"timelines/rank{rank.rank}.clock").read_text())
        for activity in activities:
            # On a busy machine the rank also waits for a core between the parts that it times.
            error = 0.1 * clock[activity] + clock["without a core"]
            assert rank.seconds[activity] == pytest.approx(clock[activity], abs=error)
    verdict = judge(found)
    assert verdict.headline.startswith("Training waits for input")
    assert {"loader", "communication"} <= {advice.topic for advice in verdict.advice}
    assert any("wait for rank 1" in advice.title for advice in verdict.advice)


def test_one_table_has_each_epoch_with_who_served_it(browser, report):
    page = browser.open(report, AFTER)

    rows = page.table("Epochs")

    epochs = ["epoch 1", "epoch 2", "epoch 3", "all epochs"]
    assert list(rows) == ["start-up", *epochs, "after the last read"]
    assert "Phases" not in page.each("h3")
    for name, read in zip(epochs, [32, 32, 32, 96], strict=True):
        served = [rows[name][f"from {who}"] for who in ("this node", "peers", "the source")]
        assert rows[name]["read"] == f"{read} MiB"
        assert sum(map(mebibytes, served)) == pytest.approx(read, abs=0.2)
        assert rows[name]["waited for the source"].endswith("%")
    uncached = browser.open(report, BEFORE).table("Epochs")["epoch 2"]
    assert uncached["waited for the source"] == uncached["blocked in I/O"]


def test_the_cache_and_the_memory_are_told_apart_and_no_time_is_predicted(browser, report):
    runs = browser.open(report, "comparison").table("Runs")
    assert (runs["cached"]["cache a node"], runs["cached"]["memory a node"]) == ("1 MiB", "512 KiB")
    assert runs["before"]["cache a node"] == "none"

    page = browser.open(report, BEFORE)

    smallest = dict(page.one(SIZES, "e.data.map(series => [series.name, series.y[0]])"))
    assert smallest["the cache alone"] < 0.2 < 0.8 < smallest["with --memory 128 MiB as well"]
    assert set(smallest) <= set(page.each(".legend span"))
    assert re.search(r"A cache of 2(\.\d)? MiB a node would spare", page.each(".lead")[0])
    assert not re.search("at best|would take", page.one("", "e.innerText"), re.IGNORECASE)


def test_zooming_hiding_and_resetting_act_on_all_plots_and_keep_each_other(browser, report):
    page = browser.open(report, BEFORE)
    whole, everything = ranges(page), total(page, THROUGHPUT)
    assert len(whole) >= 7 and are_alike(whole)
    edges = page.each(
        f"{OVER_TIME} .nsewdrag", "`${e.getAttribute('x')} ${e.getAttribute('width')}`"
    )
    assert are_alike(edges)

    zoom(page, THROUGHPUT)
    zoomed = ranges(page)
    assert are_alike(zoomed)

    hide(page, 1)
    assert ranges(page) == zoomed
    assert labels(page, READS) == labels(page, BLOCKED) == ["node0", "node2", "node3"]
    assert total(page, THROUGHPUT) == pytest.approx(everything * 3 / 4, rel=0.01)

    zoom(page, READS)
    assert labels(page, READS) == ["node0", "node2", "node3"]

    page.click(".reset")
    assert (ranges(page), total(page, THROUGHPUT)) == (whole, everything)
    assert labels(page, READS) == labels(page, BLOCKED) == [f"node{n}" for n in range(4)]
    assert not can_reset(page)


def test_the_size_chart_has_no_zoom_for_reset_to_miss(browser, report):
    page = browser.open(report, BEFORE)
    ticks = page.each(f"{SIZES} text")

    page.drag(f"{SIZES} .nsewdrag", (0.3, 0.2), (0.5, 0.5), (0.6, 0.8))

    assert page.each(f"{SIZES} text") == ticks


def test_a_pytorch_timeline_is_on_the_job_s_clock_and_follows_the_controls(browser, report):
    page = browser.open(report, TRAINING)
    whole, both = ranges(page), total(page, TIMELINE)
    first, last = page.one(TIMELINE, "[e.data[0].x[0], e.data[0].x.at(-1)]")
    reads = page.one(READS, "e.data[0].x")
    assert are_alike(whole) and "does not match" not in page.one("", "e.innerText")
    assert first < sorted(reads)[2] < max(reads) < last

    page.click("[data-zoom]")
    assert ranges(page)[-1] == pytest.approx([first, last], abs=(last - first) / 100)
    zoom(page, TIMELINE)
    assert are_alike(ranges(page))
    hide(page, 1)
    assert labels(page, BY_RANK) == labels(page, READS) == ["rank 0"]
    assert total(page, TIMELINE) < both  # Rank 1 computes for longer.

    page.click(".reset")
    assert (ranges(page), total(page, TIMELINE)) == (whole, both)
    assert labels(page, BY_RANK) == ["rank 0", "rank 1"]


@pytest.mark.parametrize("width", [1280, 360])
def test_no_table_is_cut_and_no_label_is_overprinted(browser, report, width):
    for view in ("comparison", TRAINING, AFTER):
        page = browser.open(report, view, width)

        assert page.run("return document.documentElement.scrollWidth") <= width
        is_cut = "e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1"
        assert set(page.each(":is(.rows, td)", is_cut)) == {False}
        assert not any(page.each(".chart", UNREADABLE)), page.each(".chart", UNREADABLE)
        assert min(page.each(".nsewdrag", "e.getBoundingClientRect().width")) >= 150
    is_stacked = page.one(".rows:has([aria-label=Epochs])", "e.classList.contains('stacked')")
    assert is_stacked == (width == 360)


def test_a_swipe_scrolls_and_only_a_sideways_one_zooms(browser, report):
    page = browser.open(report, AFTER, 360)
    page.run(
        """window.taken = [];
        const note = (touch) => setTimeout(() => taken.push(touch.defaultPrevented));
        for (const kind of ["touchstart", "touchmove"]) addEventListener(kind, note, true);
        """
    )

    zoom(page, THROUGHPUT, "touch")
    page.each(".reset", "e.click()")

    page.box(READS)
    top = page.run("return scrollY")
    page.drag(f"{READS} .nsewdrag", *UPWARDS, pointer="touch")
    assert set(wait_until(lambda: page.run("return taken"), "the touches")) == {False}
    assert not can_reset(page)
    if browser.name == "chromium":  # Firefox's driver sends touches to the page, and never scrolls.
        wait_until(lambda: page.run("return scrollY") > top + 50, "the page to scroll")
        page.driver.refresh()  # Otherwise the page would still be gliding in the next test.


def test_a_double_click_undoes_the_zoom_of_all(chromium, report):
    from selenium.webdriver import ActionChains

    page = chromium.open(report, BEFORE)
    whole = ranges(page)
    zoom(page, BLOCKED)

    def double_click():
        """On a busy machine the two clicks may come too far apart, so the test tries again."""
        ActionChains(page.driver).double_click(page.one(f"{BLOCKED} .nsewdrag", "e")).perform()
        return not can_reset(page)

    wait_until(double_click, "the zoom to be undone")
    assert ranges(page) == whole


def test_a_node_can_be_seen_alone_and_all_can_be_hidden(chromium, report):
    page = chromium.open(report, BEFORE)

    page.one(".readers :nth-child(3)", "e.dispatchEvent(new MouseEvent('click', {shiftKey: true}))")
    assert len(page.each(f"{READS} .scatterlayer .point")) == 3 * 32
    assert labels(page, READS) == ["node2"]
    assert set(page.one(CPU, "e.data[0].y")) != {None}

    hide(page, 2)
    assert page.each(f"{READS} .scatterlayer .point") == []
    assert set(page.one(CPU, "e.data[0].y")) == {None}


def test_every_tooltip_has_its_units(chromium, report):
    hover = """(() => {
        const [series] = e.data;
        const at = Math.max((series.y ?? []).findIndex(Boolean), 0);
        const cell = {xval: series.x[0], yval: 0};
        Plotly.Fx.hover(e, series.z ? cell : [{curveNumber: 0, pointNumber: at}]);
        return [...e.querySelectorAll(".hoverlayer text")].map(text => text.textContent).join(" ");
    })()"""
    page = chromium.open(report, TRAINING)

    texts = page.each(".chart", hover)
    page.each(".chart", "Plotly.Fx.unhover(e)")

    assert len(texts) >= 11
    for text in texts:
        assert re.search(r"\d ?(s|%|MiB/s|GiB|reads)", text), text
        assert not re.search(r"%\{|NaN|undefined", text)


def test_a_dark_theme_is_followed_by_the_page_and_its_plots(chromium, report):
    def brightness(selector, style):
        colour = page.each(selector, f"getComputedStyle(e).{style}")[0]
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    def prefer(theme):
        features = [{"name": "prefers-color-scheme", "value": theme}]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    page = chromium.open(report, BEFORE)
    zoom(page, READS)
    zoomed, light_labels = ranges(page), brightness(".xtick text", "fill")
    assert light_labels < 110 < 240 < brightness(".card", "backgroundColor")

    prefer("dark")

    wait_until(lambda: brightness(".xtick text", "fill") > 150, "the plots to be redrawn")
    assert brightness(".card", "backgroundColor") < 50 < 150 < brightness("h1", "color")
    assert ranges(page) == zoomed
    prefer("light")


def test_sixty_four_nodes_each_have_a_label_and_a_row(chromium, make_report, tmp_path):
    files = list(make_dataset(tmp_path / "data", 128, 1000).rglob("*.bin"))
    commands = [["sh", "-c", 'cat "$@" | wc', "-", *files[node::64]] for node in range(64)]
    record(tmp_path / "data", tmp_path / "trace", *commands)
    report, _ = make_report(tmp_path / "trace")

    for width, chart in itertools.product([1280, 360], [READS, BLOCKED]):
        page = chromium.open(report, width=width)
        assert labels(page, chart) == [f"node{node}" for node in range(64)]
        assert page.one(chart, UNREADABLE) == []
    shown = "table[aria-label^=Nodes] tr:not([hidden]) .name"
    assert len(page.each(shown)) == 14
    page.click("table[aria-label^=Nodes] button")
    assert len(page.each(shown)) == 64
