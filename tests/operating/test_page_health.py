"""The status page's headline, cards and charts, as a server fills, hangs, fails and stops."""

import contextlib
import signal

import numpy as np
import pytest

import tensorwire as tw
from gpu.stand_in import PRELUDE as STAND_IN
from relay import Relay
from servers import serve
from sharing.members import MIB, Member
from workers.watching import start_stuck

NOTE_HEADLINES = """
    const link = document.querySelector("#link");
    window.headlines = [link.textContent];
    new MutationObserver(() => headlines.push(link.textContent)).observe(link, { childList: true });
"""


@pytest.fixture
def owner():
    """The one user of a server whose `sinh` freezes a worker, and whose `cosh` never ends."""
    with serve(in_workers="import workers.kernels_for_tests") as server, contextlib.ExitStack() as cleanup:
        yield server, Member(server.url, None, cleanup)


def lines(page, chart):
    """The points of each unbroken line."""
    return page.each(f"{chart} polyline", "[...e.points].map(point => [point.x, point.y])")


def test_the_cards_follow_the_server_and_warn_near_ones_own_limit(page, team):
    def heights(chart):
        return {y for line in lines(page, chart) for _, y in line}

    token = team.add("vision", "16MiB")
    page.open(team.server.url, token)
    page.until(lambda: heights("#ops-chart") and page.each("#places .free") == ["1 GiB free"] * 2)
    assert page.each("#places .warning") == ["", ""]
    with team.connect(token):
        x = tw.asarray(np.ones(5 * MIB, "uint8")) + 1
        x.numpy()
        page.until(lambda: page.each("#places .used") == ["5 MiB", "0 B"] and page.each("#ops-total") == ["1 in all"])
        for chart in "#places > :first-child", "#ops-chart", "#bytes-chart":
            assert len(heights(chart)) > 1
        assert len(heights("#places > :last-child")) == 1
        assert page.each("#places .free") == ["1019 MiB free", "1 GiB free"]
        more = tw.asarray(np.ones(10 * MIB, "uint8"))
        tw.synchronize()
        page.shows("#places .warning", "You are near your limit: 1 MiB of 16 MiB is left.")
        del more
    page.until(lambda: page.each("#places .warning") == ["", ""])
    assert page.complaints() == []


def test_a_hang_or_a_cut_is_not_live_and_leaves_a_gap_in_the_charts(page, owner):
    server, _ = owner
    with Relay(server.port) as relay:
        page.open(relay.url)
        page.shows("#link", "live")
        page.shows("#no-gpu", "No GPU: it was not listed in --places")
        outages = [
            (lambda: server.process.send_signal(signal.SIGSTOP), lambda: server.process.send_signal(signal.SIGCONT)),
            (relay.refuse, relay.resume),
        ]
        for begin, end in outages:
            begin()
            page.shows("#link", "no answer")
            page.shows("#figures-age", "old")
            assert page.each("#ops-rate") == ["\N{EN DASH}"]
            count = len(lines(page, "#places"))
            end()
            page.shows("#link", "live")
            before, after = lines(page, "#places")[count - 1 : count + 1]
            assert before[-1][0] < after[0][0]


def test_a_frozen_worker_and_a_shutdown_are_not_live(page, owner):
    server, user = owner
    page.open(server.url)
    start_stuck(user, "sinh")
    page.shows("#link", "your worker is not answering")
    assert page.column("sessions", "State")[0].split() == ["busy", "sinh"]
    assert "old figures" in page.column("sessions", "Memory")[0]
    page.press("Stop the worker of default")
    page.shows("#losses", "It is not answering")
    page.find("#proceed").click()
    page.shows("#link", "live")

    start_stuck(user, "cosh")
    server.process.terminate()
    page.shows("#link", "shutting down")
    page.browser.execute_script(NOTE_HEADLINES)
    server.process.terminate()
    page.shows("#link", "no answer from the server, which was shutting down")
    assert "live" not in page.browser.execute_script("return headlines")


def test_each_stand_in_gpu_has_a_card_and_one_that_fails_says_why(page, tmp_path):
    gone = tmp_path / "gone"
    stays = "if 'serve' in sys.orig_argv:\n    from tensorwire_server import serving; serving._FATAL_TICKS = 10_000"
    options = {"everywhere": stays, "in_workers": STAND_IN, "env": {"STAND_IN_GONE": str(gone)}}
    with serve("--memory-limit", "64MiB", places="gpu:0,gpu:1,cpu", **options) as server, tw.connect(server.url):
        x, y = tw.asarray(np.ones(MIB // 8)), tw.asarray(np.ones(60 * MIB, "uint8"), device="gpu:1")
        tw.synchronize()
        page.open(server.url)
        assert page.each("#places .name") == [x.place, y.place, "cpu"] and page.each("#no-gpu") == [""]
        assert ["stand-in" in text for text in page.each("#places .device")] == [True, True, False]
        assert page.each("#places .free") == ["63 MiB free", "4 MiB free", "64 MiB free"]
        assert page.each("#places .warning") == ["", "gpu:1 is nearly full: 4 MiB is free.", ""]
        assert page.column("sessions", "Memory") == ["61 MiB\n1 MiB on gpu:0\n60 MiB on gpu:1"]

        gone.touch()
        with pytest.raises(tw.SessionLostError):
            tw.tan(x).numpy()  # the stand-in's tan makes an illegal access
        page.shows("#link", "a device has failed")
        page.shows("#places .failed .problem", "CUDA status 100")
        assert page.each("#places .failed :is(.name, .free)") == ["gpu:0", "unusable"]
        server.process.kill()
        page.shows("#link", "no answer from the server, whose device had failed")
