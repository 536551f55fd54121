"""Reaching the status page and /docs in headless Chromium: tokens, a proxy, and the content security policy."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from urllib.parse import quote

import httpx
import pytest

import tensorwire as tw
from outside import program
from servers import ROOT
from sharing.decoder_targets import saved_program

MARKUP = "<img src=x onerror=\"document.title='ran'\"></td><b>&amp;"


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


def authorize(page, token):
    page.find("button.authorize").click()
    page.find(".auth-container input").send_keys(token + "\n")
    page.find(".btn-done").click()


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
            assert page.column("sessions", "Session") == [mine.id] and page.column("workers", "User") == ["vision"]
            assert page.column("published", "Name") == ["filters"]
            assert page.each("#places .used")[0] == "3 MiB"
            assert page.each("#places .yours")[0] == "yours: 2 MiB of 64 MiB"
            page.find("#sign-out").click()
            assert mine.id not in page.browser.page_source
            page.sign_in(ops)
            page.shows("#sessions", theirs.id)
            assert page.column("sessions", "Session") == [mine.id, theirs.id]
            assert page.column("published", "Name") == ["filters", "vocabulary"]
    team.revoke_all()
    page.shows("#refusal", "revoked")


def test_names_stay_text_and_readable(page, team, monkeypatch):
    token, script = team.add(MARKUP), "обучение_模型_é.py"
    headers = {"Authorization": f"Bearer {token}"}
    httpx.post(f"{team.server.url}/v1/sessions", json={"label": MARKUP}, headers=headers).raise_for_status()
    program_url = f"{team.server.url}/v1/programs/{quote(MARKUP.replace('/', ''))}"
    httpx.put(program_url, content=saved_program(), headers=headers).raise_for_status()
    monkeypatch.setattr(sys, "argv", [script])
    with team.connect(token):
        tw.publish(MARKUP, tw.ones(1))
        page.open(team.server.url, token)
        page.shows("#viewer", MARKUP)
        labelled, named = page.column("sessions", "Client")
        assert named.startswith(f"{script} (pid ")
        assert [labelled] == page.column("published", "Name") == page.column("workers", "User") == [MARKUP]
        assert page.column("programs", "Name") == [MARKUP.replace("/", "")]
        page.find("#workers td button").click()
        page.shows("#question", MARKUP)
        page.shows("#losses", f"{MARKUP}, {script}")
    assert page.each(":is(main, nav, dialog) :is(img, b)") == [] and page.browser.title == "Tensorwire"
    assert page.complaints() == []


def test_the_first_execute_in_the_docs_works_and_a_refusal_points_to_authorize(page, team):
    token, answer = team.add("vision"), ".live-responses-table .response"
    page.browser.get(f"{team.server.url}/docs")
    for control in ".opblock-summary-control", ".try-out__btn", ".execute":
        page.find(f".opblock {control}").click()
    page.shows(answer, "press Authorize")
    authorize(page, token)
    page.find(".opblock .execute").click()
    page.until(lambda: page.each(f"{answer} .response-col_status") == ["200"])
    assert json.loads(page.each(f"{answer} .highlight-code code")[0])["outputs"][0]["data"] == [11, 12, 13]
    assert f"{team.server.url}/v1/ops/add" in page.fetched()


def test_both_pages_work_behind_a_prefix_and_load_nothing_from_elsewhere(page, team, prefixed):
    token = team.add("vision")
    page.browser.get(prefixed)
    page.sign_in(token)
    with tw.connect(prefixed, token) as session:
        assert session.transport == "stream"
        page.shows("#sessions", session.id)
    fetched = page.fetched()
    page.find("nav a").click()
    authorize(page, token)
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
