import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from aligner.report.page import write_page


class OpenPage:
    """A report in the browser. A chart is named by its title."""

    def __init__(self, browser, path):
        self.browser = browser
        self.path = path
        self.run = browser.execute_script

    def resize(self, width, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def show(self, *folders):
        write_page(folders, self.path)
        self.load()

    def load(self):
        self.browser.get(self.path.as_uri())
        self.wait_until_ready()

    def wait_until_ready(self):
        self.wait_for(lambda: self.run("return document.body.dataset.ready"))

    def wait_for(self, condition):
        WebDriverWait(self.browser, 30, poll_frequency=0.02).until(lambda _: condition())

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent.trim())", selector)

    def text(self, selector):
        return " ".join(" ".join(self.texts(selector)).split())

    def table(self, selector):
        script = "return [...document.querySelector(arguments[0]).rows].map(r => [...r.cells].map(c => c.textContent))"
        return self.run(script, selector)

    def select(self, name, label):
        Select(self.find(f"#{name}")).select_by_visible_text(label)

    def type(self, name, value):
        field = self.find(f"#{name}")
        self.run("arguments[0].focus(); arguments[0].select()", field)
        webdriver.ActionChains(self.browser).send_keys(f"{value}\n").perform()

    def titles(self):
        return self.texts("figcaption bdi")

    def chart(self, title, part=".plot"):
        figure = self.browser.find_elements(By.TAG_NAME, "figure")[self.titles().index(title)]
        return figure.find_element(By.CSS_SELECTOR, part)

    def zoom_range(self):
        return [int(self.find(name).get_property("value")) for name in ("#from", "#to")]

    def position(self, element, share=0.5):
        """Scrolls to the element. Gives the point at half its height, and at that share of its width."""
        script = "arguments[0].scrollIntoView({block: 'center'}); return arguments[0].getBoundingClientRect()"
        box = self.run(script, element)
        return {"x": box["x"] + min(max(share * box["width"], 1), box["width"] - 1), "y": box["y"] + box["height"] / 2}

    def mouse(self, kind, position, **more):
        self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind} | position | more)

    def point_at(self, title, step):
        first, last = self.zoom_range()
        self.mouse("mouseMoved", self.position(self.chart(title, ".u-over"), (step - first) / max(1, last - first)))

    def tap(self, element, share=0.5):
        for kind, points in (("touchStart", [self.position(element, share)]), ("touchEnd", [])):
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def readout(self):
        """The heading of the readout that is showing, and its values by label."""
        shown = ".readout:not([hidden])"
        return self.text(f"{shown} b"), dict(
            zip(self.texts(f"{shown} .run"), self.texts(f"{shown} .value"), strict=True)
        )


@pytest.fixture(scope="session")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    # Without its cache of pages, Back loads the report anew, which is when a browser may restore controls wrongly.
    for flag in [*flags.split(), "disable-sync", "disable-back-forward-cache", "disable-smooth-scrolling"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def page(browser, tmp_path):
    """A test fails if its page logs an error, which includes anything that the Content-Security-Policy blocks."""
    opened = OpenPage(browser, tmp_path / "page.html")
    opened.resize(1200)
    opened.mouse("mouseMoved", {"x": 0, "y": 0})
    yield opened
    assert browser.get_log("browser") == []
