"""Drives a real Chromium or Firefox through WebDriver, with no way out to the network."""

import os
import shutil

import pytest
from testbed import wait_until

# The page's own policy forbids requests, so one that it tried shows up as a violation.
COLLECT_COMPLAINTS = """() => {
    window.complaints = [];
    addEventListener("error", (error) => complaints.push(error.message));
    addEventListener("unhandledrejection", (error) => complaints.push(`${error.reason}`));
    addEventListener("securitypolicyviolation", (sent) => complaints.push(sent.blockedURI));
    for (const level of ["log", "warn", "error"]) console[level] = (text) => complaints.push(`${text}`);
}"""


def _program(*names):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"{names[-1]} not installed")
    return found


def _chromium(webdriver):
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium-browser", "chromium")
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-quic", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.enable_bidi = True
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def _firefox(webdriver):
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox-esr", "firefox")
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("dom.w3c_touch_events.enabled", 1)  # A phone's Firefox has them on.
    options.set_preference("dom.ipc.processPrelaunch.enabled", False)
    options.enable_bidi = True
    driver = _program(os.environ.get("GECKODRIVER", "geckodriver"), "geckodriver")
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


class Browser:
    """One window. Selectors look only at the view of the report that is shown."""

    def __init__(self, name):
        webdriver = pytest.importorskip("selenium.webdriver")
        os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
        self.name, self._address, self._width = name, None, None
        self.driver = {"chromium": _chromium, "firefox": _firefox}[name](webdriver)
        self.driver.command_executor.client_config.websocket_timeout = 120  # Tests share the cores.
        self.driver.set_script_timeout(120)
        self.driver.script.pin(COLLECT_COMPLAINTS)

    def open(self, path, view=None, width=1280):
        """Shows a view, with nothing zoomed or hidden. A page that is open is not loaded again."""
        if width != self._width:
            self._width = width
            self.driver.browsing_context.set_viewport(
                context=self.driver.current_window_handle, viewport={"width": width, "height": 900}
            )
        if path != self._address:
            self._address = path
            self.driver.get(f"{path.as_uri()}#{view}")
        elif view:
            self.run("location.hash = arguments[0]", view)
        is_drawn = "e.layout?.width == e.clientWidth && !!e.querySelector('.main-svg')"
        wait_until(lambda: not view or self.each("", "e.id") == [view], f"the view {view}")
        wait_until(lambda: all(self.each(".chart", is_drawn)), "the charts")
        self.each(".reset", "e.click()")
        return self

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def each(self, selector, expression="e.textContent"):
        """Returns the value of the expression for each element `e` that matches."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => ({expression}))"
        return self.run(script, f"main:not([hidden]) {selector}")

    def one(self, selector, expression="e.textContent"):
        (value,) = self.each(selector, expression)
        return value

    def box(self, selector):
        """Scrolls the first match to the middle of the window, and returns its rectangle."""
        script = """
            const element = document.querySelector(arguments[0]);
            element.scrollIntoView({block: "center"});
            return element.getBoundingClientRect().toJSON();
        """
        return self.run(script, f"main:not([hidden]) {selector}")

    def drag(self, selector, *places, pointer="mouse"):
        """Presses at the first place and lets go at the last. Places are shares of the element."""
        from selenium.webdriver.common.actions.action_builder import ActionBuilder
        from selenium.webdriver.common.actions.pointer_input import PointerInput

        box = self.box(selector)
        actions = ActionBuilder(self.driver, PointerInput(pointer, pointer), duration=20)
        points = [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in places]
        actions.pointer_action.move_to_location(*map(round, points[0])).pointer_down()
        for point in points[1:]:
            actions.pointer_action.move_to_location(*map(round, point))
        actions.pointer_action.pointer_up()
        actions.perform()

    def click(self, selector):
        self.drag(selector, (0.5, 0.5))

    def table(self, title):
        """Returns each row of a table by its first cell, as a dictionary by heading."""
        cells = "[...e.cells].map(cell => cell.textContent)"
        (_, *headings), *rows = self.each(f"table[aria-label='{title}'] tr", cells)
        return {name: dict(zip(headings, row, strict=False)) for name, *row in rows}

    def take_complaints(self):
        return self.run("return window.complaints?.splice(0) ?? []")
