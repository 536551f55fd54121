"""A page in the browser, as its reader sees it."""

import contextlib

from selenium.webdriver.support.ui import WebDriverWait

_SEEN = "e.checkVisibility() ? e.innerText.trim() : ''"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.until(lambda: self.browser.find_element("css selector", selector))

    def until(self, condition):
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: condition())

    def each(self, selector, expression=_SEEN):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.browser.execute_script(script, selector)

    def column(self, table, title):
        """Each cell's lines."""
        return self.each(f"#{table} td[data-title='{title}']")

    def shows(self, selector, text=""):
        element = self.find(selector)
        return self.until(lambda: element.is_displayed() and text in element.text)

    def open(self, url, token=None):
        self.browser.get(url)
        if token:
            self.sign_in(token)
        self.shows("#status")

    def sign_in(self, token):
        self.shows("#sign-in")
        self.find("#token").send_keys(token + "\n")

    def press(self, label):
        """The pointer then leaves, since a table keeps its rows while it is over them."""
        button = self.find(f"button[aria-label='{label}']")
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        button.click()
        self.point_away()

    def point_away(self):
        self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": 1, "y": 1})

    def sort(self, table, title):
        self.browser.find_element("xpath", f"//table[@id='{table}']//th/button[.='{title}']").click()

    @contextlib.contextmanager
    def width(self, pixels):
        metrics = {"width": pixels, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        try:
            yield
        finally:
            self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def fetched(self):
        return self.browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")

    def complaints(self):
        """Script errors, failed loads, and whatever the content security policy blocked."""
        return [entry["message"] for entry in self.browser.get_log("browser") if " 401 " not in entry["message"]]
