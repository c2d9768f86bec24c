"""The page in use, in a real browser: zooming, hiding, tooltips, many nodes, width and theme."""

import itertools
import re

import pytest
from testbed import make_dataset, wait_until
from traced_jobs import needs, record, workload_commands

pytestmark = needs("polars", "plotly", "jinja2")
READS, THROUGHPUT, BLOCKED, CPU = LINKED = [
    f"[aria-label^='{title}']" for title in ("Which", "Throughput", "Blocked in", "CPU")
]


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("three")
    data = make_dataset(scratch / "data", 20, 1000)
    commands = workload_commands(data, scratch, "own-order", 3, epochs=2)
    sampled = [["sh", "-c", '"$@" && sleep 1', "-", *command] for command in commands]
    record(data, scratch / "trace", *sampled)
    return scratch / "trace"


@pytest.fixture(scope="module")
def many_nodes(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("many")
    files = list(make_dataset(scratch / "data", 128, 1000).rglob("*.bin"))
    commands = [["sh", "-c", 'cat "$@" | wc', "-", *files[node::64]] for node in range(64)]
    record(scratch / "data", scratch / "trace", *commands)
    return scratch / "trace"


@pytest.fixture
def page(open_report, three_nodes):
    return open_report(three_nodes)[0]


def ranges(page):
    return [page.locator(chart).evaluate("chart => chart.layout.xaxis.range") for chart in LINKED]


def labels(page, chart):
    return page.locator(f"{chart} .ytick text").all_text_contents()


def total(page):
    return page.locator(THROUGHPUT).evaluate("chart => chart.data[0].y.reduce((a, b) => a + b)")


def plot_area(page, chart):
    (area := page.locator(f"{chart} .nsewdrag")).evaluate(
        "e => e.scrollIntoView({block: 'center'})"
    )
    return area.bounding_box()


def zoom(page, chart):
    box = plot_area(page, chart)
    page.mouse.move(box["x"] + 0.3 * box["width"], middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], middle, steps=4)
    page.mouse.up()
    page.wait_for_selector(".reset:enabled")


def test_zooming_hiding_and_resetting_act_on_all_plots_and_keep_each_other(page):
    whole, everything = ranges(page), total(page)

    zoom(page, THROUGHPUT)
    zoomed = ranges(page)
    assert zoomed == [zoomed[0]] * 4 != whole

    page.click(".readers button:text-is('node1')")
    assert ranges(page) == zoomed
    assert labels(page, READS) == labels(page, BLOCKED) == ["node0", "node2"]
    assert total(page) == pytest.approx(everything * 2 / 3, rel=0.01)

    zoom(page, READS)
    wait_until(lambda: ranges(page)[-1][0] > zoomed[0][0], "a closer zoom")
    assert labels(page, READS) == ["node0", "node2"]

    page.click(".reset")
    assert (ranges(page), total(page)) == (whole, everything)
    assert labels(page, READS) == labels(page, BLOCKED) == ["node0", "node1", "node2"]
    assert page.locator(".reset").is_disabled()


def test_a_double_click_undoes_the_zoom_of_all(page):
    whole = ranges(page)
    zoom(page, BLOCKED)
    box = plot_area(page, THROUGHPUT)

    page.mouse.dblclick(box["x"] + 20, box["y"] + 20)

    page.wait_for_selector(".reset:disabled")
    assert ranges(page) == whole


def test_a_node_can_be_seen_alone_and_all_can_be_hidden(page):
    page.click(".readers button:text-is('node2')", modifiers=["Shift"])
    assert page.locator(f"{READS} .scatterlayer .point").count() == 40
    own = page.locator(CPU).evaluate("chart => chart.data.slice(0, 2).map(series => series.y)")
    assert labels(page, READS) == ["node2"] and any(value is not None for value in own[0])

    page.click(".readers button:text-is('node2')")
    assert page.locator(f"{READS} .scatterlayer .point").count() == 0
    assert set(page.locator(CPU).evaluate("chart => chart.data[0].y")) == {None}


def test_every_tooltip_has_its_units(page):
    charts = page.locator(".chart").all()
    assert len(charts) >= 9
    for chart in charts:
        chart.evaluate(
            """chart => {
                const at = Math.max((chart.data[0].y ?? []).findIndex(Boolean), 0);
                const cell = {xval: chart.data[0].x[0], yval: 0};
                Plotly.Fx.hover(chart, chart.data[0].z ? cell : [{curveNumber: 0, pointNumber: at}]);
            }"""
        )
        text = " ".join(chart.locator(".hoverlayer text").all_text_contents())
        assert re.search(r"\d ?(s|%|MiB/s|GiB|reads)", text), text
        assert not re.search(r"%\{|NaN|undefined", text)


@pytest.mark.parametrize("width", [1280, 360])
def test_sixty_four_nodes_each_have_a_label_that_overlaps_no_other(open_report, many_nodes, width):
    page, _ = open_report(many_nodes, width=width)

    for chart in (READS, BLOCKED):
        ticks = page.locator(f"{chart} .ytick text")
        assert ticks.all_text_contents() == [f"node{node}" for node in range(64)]
        tops = ticks.evaluate_all("ticks => ticks.map(tick => tick.getBoundingClientRect().top)")
        assert (
            min(below - above for above, below in itertools.pairwise(tops)) >= 11
        )  # the font's size


def test_a_narrow_window_needs_no_scrolling_sideways(open_report, three_nodes, many_nodes):
    page, _ = open_report(three_nodes, many_nodes, width=360)

    for link in page.locator("nav a").all():
        link.click()
        page.wait_for_selector(f"{link.get_attribute('href')}:not([hidden]) .main-svg")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        areas = page.locator("main:not([hidden]) .nsewdrag").all()
        assert min(area.bounding_box()["width"] for area in areas) >= 150


def test_a_dark_theme_is_followed_by_the_page_and_its_plots(page):
    def brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{style}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    zoom(page, READS)
    zoomed, light_labels = ranges(page), brightness(".xtick text", "fill")
    assert light_labels < 110 < 240 < brightness(".card", "backgroundColor")

    page.emulate_media(color_scheme="dark")

    wait_until(lambda: brightness(".xtick text", "fill") > 150, "the plots to be redrawn")
    assert brightness(".card", "backgroundColor") < 50 < 150 < brightness("h1", "color")
    assert ranges(page) == zoomed
