import shutil
from functools import cache

import pytest
from traced_jobs import milkweed


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture(scope="module")
def make_report(tmp_path_factory):
    @cache
    def make(*words):
        path = tmp_path_factory.mktemp("report") / "report.html"
        done = milkweed("report", *words, "-o", path)
        assert done.returncode == 0, done.stderr
        return path, done

    return make


@pytest.fixture
def open_report(browser, make_report):
    """Makes a report and opens it; afterwards, checks that it neither complained nor fetched."""
    page, complaints = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)  # other tests may have both cores
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda sent: sent.url.startswith("http") and complaints.append(sent.url))

    def open_it(*words, width=1280):
        page.set_viewport_size({"width": width, "height": 900})
        path, done = make_report(*words)
        page.goto(path.as_uri())
        return page, done

    yield open_it
    page.close()
    assert complaints == []
