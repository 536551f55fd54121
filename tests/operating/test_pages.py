"""The status page and /docs, in headless Chromium."""

import contextlib
import socket
import subprocess
import time

import httpx
import numpy as np
import pytest
from selenium.webdriver.support.ui import WebDriverWait

import tensorwire as tw
from outside import program
from relay import Relay
from servers import ROOT

MARKUP = "<img src=x onerror=\"document.title='ran'\"></td><b>&amp;"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.until(lambda: self.browser.find_element("css selector", selector))

    def until(self, condition):
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: condition())

    def each(self, selector, expression="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.browser.execute_script(script, selector)

    def rows(self, table):
        return self.each(f"#{table} tbody tr", "[...e.cells].map(cell => cell.textContent)")

    def shows(self, selector, text=""):
        element = self.find(selector)
        return self.until(lambda: element.is_displayed() and text in element.text)

    def sign_in(self, token):
        self.shows("#sign-in")
        self.find("#token").send_keys(token + "\n")

    def fetched(self):
        return self.browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")

    def complaints(self):
        """Script errors, failed loads, and whatever the content security policy blocked."""
        return [entry["message"] for entry in self.browser.get_log("browser") if " 401 " not in entry["message"]]


@pytest.fixture
def page(chromium):
    chromium.get_log("browser")
    yield Page(chromium)
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")


@pytest.fixture
def prefixed(team, tmp_path):
    """The team's server behind nginx, with the `location` block that the docs give."""
    location = (ROOT / "docs/deployment.md").read_text().split("```nginx\n")[1].split("```")[0]
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temporary}"
        f"server {{ listen 127.0.0.1:{port}; {location.replace('http://127.0.0.1:7470', team.server.url)} }} }}"
    )
    with subprocess.Popen([program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            while nginx.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}/tensorwire"
        finally:
            nginx.kill()


def test_a_server_without_a_token_shows_its_places_at_once(page, server, session):
    page.browser.get(server.url)
    page.shows("#sessions", session.id)
    assert page.each("#places .name") == [str(place) for place in session.places]
    assert not page.find("#sign-in").is_displayed() and not page.find("#sign-out").is_displayed()
    assert page.complaints() == []


def test_it_asks_for_the_token_and_keeps_it_until_signing_out(page, team):
    token = team.add("vision")
    page.browser.get(team.server.url)
    page.sign_in("wrong")
    page.shows("#refusal", "wrong")
    page.sign_in(f"“{token}”")
    page.shows("#refusal", "ASCII")
    assert not page.find("#status").is_displayed()
    page.sign_in(f"  {token} ")
    page.shows("#viewer", "vision")
    page.browser.refresh()
    page.shows("#sessions", "No sessions")
    assert not any(token in url for url in (page.browser.current_url, *page.fetched()))
    page.find("#sign-out").click()
    page.browser.refresh()
    page.shows("#sign-in")


def test_a_user_sees_their_own_rows_and_an_admin_everyones(page, team):
    vision, speech, ops = team.add("vision", "64MiB"), team.add("speech"), team.add("ops", admin=True)
    with team.connect(vision) as mine:
        tw.publish("filters", tw.ones(1 << 18))
        with team.connect(speech) as theirs:
            tw.publish("vocabulary", [tw.ones(1 << 16), tw.ones(1 << 16)])
            page.browser.get(team.server.url)
            page.sign_in(vision)
            page.shows("#sessions", mine.id)
            assert [row[:2] for row in page.rows("sessions")] == [[mine.id, "vision"]]
            assert [row[:2] + row[3:] for row in page.rows("published")] == [["filters", "vision", "1", "2 MiB"]]
            assert page.each("#places .used")[0] == "3 MiB"
            assert page.each("#places .yours")[0] == "yours: 2 MiB of 64 MiB"
            page.find("#sign-out").click()
            assert mine.id not in page.browser.page_source
            page.sign_in(ops)
            page.shows("#sessions", theirs.id)
            assert [row[0] for row in page.rows("sessions")] == [mine.id, theirs.id]
            assert [row[0] for row in page.rows("published")] == ["filters", "vocabulary"]
    team.revoke_all()
    page.shows("#refusal", "revoked")


def test_the_charts_follow_the_server(page, team):
    def heights(chart):
        return {
            point.split(",")[1] for points in page.each(chart, "e.getAttribute('points')") for point in points.split()
        }

    token = team.add("vision")
    page.browser.get(team.server.url)
    page.sign_in(token)
    page.until(lambda: heights("#ops-chart polyline"))
    with team.connect(token):
        x = tw.asarray(np.ones(5 << 17)) + 1
        x.numpy()
        for chart in "#places > :first-child .series-0", "#ops-chart .series-0", "#bytes-chart .series-1":
            page.until(lambda chart=chart: len(heights(chart)) > 1)
        page.until(lambda: page.each("#places .used") == ["5 MiB", "0 B"])
        assert page.each("#ops-total") == ["1 in all"]
        assert len(heights("#places > :last-child polyline")) == 1
    page.shows("#sessions", "No sessions")
    assert page.complaints() == []


def test_names_stay_text(page, team):
    token = team.add(MARKUP)
    headers = {"Authorization": f"Bearer {token}"}
    httpx.post(f"{team.server.url}/v1/sessions", json={"label": MARKUP}, headers=headers).raise_for_status()
    with team.connect(token):
        tw.publish(MARKUP, tw.ones(1))
    page.browser.get(team.server.url)
    page.sign_in(token)
    page.shows("#viewer", MARKUP)
    assert page.rows("sessions")[0][1:3] == page.rows("published")[0][:2] == [MARKUP, MARKUP]
    assert page.each("main img, main b, nav img") == [] and page.browser.title == "Tensorwire"
    assert page.complaints() == []


def test_the_tables_fit_half_a_screen(page, team):
    token = team.add("vision")
    wide = ["0" * 16, "vision", "train.py" * 8, "disconnected", "59 min", "100,000", "1,023 MiB", "10,000,000"]
    cells = "e.querySelectorAll('#sessions tbody td')"
    fill = f"{cells}.forEach((cell, n) => (cell.firstElementChild ?? cell).textContent = {wide}[n])"
    size = page.browser.get_window_size()
    page.browser.set_window_size(900, size["height"])
    try:
        with team.connect(token) as session:
            page.browser.get(team.server.url)
            page.sign_in(token)
            page.shows("#sessions", session.id)
            overflow = page.each(".rows", f"({fill}, e.scrollWidth - e.clientWidth)")
        assert overflow == [0, 0]
    finally:
        page.browser.set_window_size(**size)


def test_a_long_table_shows_its_largest_rows(page, team):
    token = team.add("vision")
    with team.connect(token):
        for n in range(205):
            tw.publish(f"step-{n}", tw.ones(n))
    page.browser.get(team.server.url)
    page.sign_in(token)
    page.shows("#published caption", "The 200 largest of 205")
    assert [row[0] for row in page.rows("published")] == [f"step-{n}" for n in range(204, 4, -1)]


def test_it_says_when_the_server_is_gone_and_carries_on_when_it_is_back(page, server):
    with Relay(server.port) as relay:
        page.browser.get(relay.url)
        page.shows("#link", "live")
        relay.refuse()
        relay.cut()
        page.shows("#link", "no answer")
        relay.resume()
        page.shows("#link", "live")


def test_both_pages_work_behind_a_prefix_and_load_nothing_from_elsewhere(page, team, prefixed):
    token = team.add("vision")
    page.browser.get(prefixed)
    page.sign_in(token)
    with tw.connect(prefixed, token) as session:
        assert session.transport == "stream"
        page.shows("#sessions", session.id)
    fetched = page.fetched()
    page.find("nav a").click()
    page.find("button.authorize").click()
    page.find(".auth-container input").send_keys(token + "\n")
    page.find(".btn-done").click()
    for control in ".opblock-summary-control", ".try-out__btn", ".execute":
        page.find(f"#operations-sessions-open_session {control}").click()
    page.shows(".live-responses-table .response", '"vision"')
    fetched += page.fetched()
    assert f"{prefixed}/v1/sessions" in fetched and all(url.startswith(f"{prefixed}/") for url in fetched)
    paths = httpx.get(f"{prefixed}/openapi.json").json()["paths"]
    assert set(page.each(".opblock-summary-path", "e.dataset.path")) == set(paths)
    assert page.complaints() == []


@pytest.mark.parametrize("path", ["/", "/docs", "/static/status.js", "/static/icon.svg", "/static/swagger-ui.css"])
def test_the_files_need_no_token_and_carry_a_strict_policy(team, path):
    response = httpx.get(team.server.url + path)
    policy = response.headers["content-security-policy"]
    assert response.status_code == httpx.head(team.server.url + path).status_code == 200
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert not any(word in policy for word in ("unsafe", "http", "*"))


@pytest.mark.parametrize("name", ["", "missing.js", "status.html", "..%2Fpages.py", "%2E%2E", "%00"])
def test_no_other_file_is_served(team, name):
    response = httpx.get(f"{team.server.url}/static/{name}")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")
