import json
import os
import shutil

import pytest


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def load(self, path, width=1280):
        """Load an HTML file, and return all requested URLs except data URIs."""
        viewport = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
        self.driver.get("about:blank")
        for log_type in "performance", "browser":
            self.driver.get_log(log_type)  # reading clears the log
        self.driver.get(path.as_uri())
        events = [json.loads(e["message"])["message"] for e in self.driver.get_log("performance")]
        requests = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        urls = [request["request"]["url"] for request in requests]
        return [url for url in urls if not url.startswith("data:")]

    def load_and_check(self, path, width=1280):
        """Load a report, and assert that it is self-contained and fits the viewport width."""
        assert self.load(path, width) == [path.as_uri()]
        assert self.driver.get_log("browser") == []  # would list requests blocked by the CSP
        assert all(self.query_all("img", "e.complete && e.naturalWidth > 0"))
        assert self.query_all("html", "e.scrollWidth <= e.clientWidth") == [True]
        assert self.query_all("script, iframe, a, svg, marquee") == []

    def query_all(self, selector, expression="e.textContent.trim()"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.driver.execute_script(script, selector)

    def get_rows(self, selector):
        return self.query_all(f"{selector} tbody tr", "[...e.cells].map(c => c.textContent.trim())")

    def get_text(self, selector="body"):
        return " ".join(" ".join(self.query_all(selector)).split())


@pytest.fixture(scope="session")
def browser():
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not chromedriver:
        skip_or_fail = pytest.fail if os.environ.get("ERPN_REQUIRE_BROWSER") else pytest.skip
        skip_or_fail("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--disable-dev-shm-usage",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium's sandbox does not support root
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield Browser(driver)


@pytest.fixture
def html_path(tmp_path):
    return tmp_path / "report.html"
