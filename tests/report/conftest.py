import pytest
from browsers import Browser
from traced_jobs import milkweed


@pytest.fixture(scope="module")
def browsers():
    """Gives a function that returns a browser by its name, and starts each only once."""
    started = {}

    def get(name):
        if name not in started:
            started[name] = Browser(name)
        return started[name]

    yield get
    for browser in started.values():
        browser.driver.quit()


@pytest.fixture
def chromium(browsers):
    yield (browser := browsers("chromium"))
    assert browser.take_complaints() == []


@pytest.fixture(params=["chromium", "firefox"])
def browser(browsers, request):
    yield (browser := browsers(request.param))
    assert browser.take_complaints() == []


@pytest.fixture(scope="session")
def make_report(tmp_path_factory):
    def make(*words):
        path = tmp_path_factory.mktemp("report") / "report.html"
        done = milkweed("report", *words, "-o", path)
        assert done.returncode == 0, done.stderr
        return path, done

    return make
