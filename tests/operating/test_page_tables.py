"""The status page's tables: who holds memory, in what state, and the buttons that end it."""

import contextlib

import pytest

import tensorwire as tw
from sharing.decoder_targets import saved_program
from sharing.members import MIB, Member
from surviving.harness import interrupted


@pytest.fixture
def member(team):
    """Adds a user to the team."""
    with contextlib.ExitStack() as cleanup:
        yield lambda *arguments, **options: Member(team.server.url, team.add(*arguments, **options), cleanup)


def test_running_work_names_and_programs_add_up_to_each_place(page, member, place, other):
    vision = member("vision")
    vision.http.put("/v1/programs/mine", content=saved_program(512)).raise_for_status()
    vision.connect()
    tw.publish("weights", [tw.ones(MIB, "uint8"), tw.ones(3 * MIB, "uint8", device=other)])
    page.open(vision.url, vision.token)
    seen = {}

    @tw.jit
    def endless(x):
        large = tw.cumulative_sum(tw.broadcast_to(x, (5 * MIB,)))
        return tw.static.while_loop(lambda n, y: n >= 0, lambda n, y: (n + y[0], y), [x, large])[0]

    def shows_the_loop():
        seen.update({table: page.column(table, "Memory") for table in ("sessions", "published", "programs")})
        seen.update(used=page.each("#places .used"), state=page.column("sessions", "State")[0].split()[0])
        return seen["sessions"] == [f"40 MiB\non {place}"]

    with interrupted(shows_the_loop):
        endless(tw.ones(())).item()
    assert seen["state"] == "busy"
    assert set(seen["published"][0].splitlines()) == {"4 MiB", f"1 MiB on {place}", f"3 MiB on {other}"}
    assert seen["programs"][0].startswith("2 MiB\n")
    assert seen["used"] == ["43 MiB", "3 MiB"]
    assert page.complaints() == []


def test_a_script_of_small_ops_is_busy_and_a_rest_session_is_idle(page, member):
    vision = member("vision")
    vision.open()
    vision.connect()
    one = tw.ones(())
    page.open(vision.url, vision.token)
    page.until(lambda: (one + one).item() and page.column("sessions", "State") == ["idle", "busy"])
    assert page.column("sessions", "Client")[0] == "REST session"
    page.until(lambda: page.column("sessions", "State") == ["idle", "idle"])


def test_a_column_sorts_by_value_and_a_long_table_starts_with_its_largest_rows(page, member):
    vision, names = member("vision"), [f"step-{n}" for n in range(205)]
    with vision.connect():
        for n, name in enumerate(names):
            tw.publish(name, tw.ones(n))
    page.open(vision.url, vision.token)
    page.shows("#published caption", "The 200 largest of 205. The others hold 80 B.")
    assert page.column("published", "Name") == names[:4:-1]
    page.sort("published", "Name")
    assert page.column("published", "Name") == names[5:]
    page.find("#published caption button").click()
    page.point_away()
    for order in names[::-1], names:
        page.sort("published", "Memory")
        assert page.column("published", "Name") == order
    assert page.each("#published th[aria-sort]", "[e.textContent, e.ariaSort]") == [["Memory", "ascending"]]


def test_an_admin_ends_one_session_and_then_a_worker_knowing_what_is_lost(page, member):
    vision, ops = member("vision"), member("ops", admin=True)
    vision.http.put("/v1/programs/mine", content=saved_program()).raise_for_status()
    spared, session = vision.open(), vision.connect()
    x = tw.ones(MIB)
    tw.publish("weights", tw.ones(MIB, "uint8"))
    page.open(ops.url, ops.token)

    page.press(f"End session {session.id}")
    page.shows("#losses", "It loses 1 tensor and any queued work, 8 MiB in all.")
    page.find("#cancel").click()
    assert x[0].item() == 1
    page.press(f"End session {session.id}")
    page.find("#proceed").click()
    page.point_away()
    page.until(lambda: page.column("sessions", "Session") == [spared.rpartition("/")[2]])
    with pytest.raises(tw.SessionLostError, match="closed by 'ops'"):
        x[0].item()

    page.press("Stop the worker of vision")
    for loss in "1 session (0 B): REST session", "1 published name (1 MiB): weights", "1 stored program":
        page.shows("#losses", loss)
    page.find("#proceed").click()
    page.point_away()
    page.until(lambda: not page.each("tbody tr"))
    assert "stopped by 'ops'" in vision.http.post(f"{spared}/heartbeat").json()["error"]["message"]
    assert not page.find("#confirm").is_displayed() and page.complaints() == []


def test_a_row_that_ends_stays_under_the_pointer_and_cannot_be_ended_again(page, member):
    vision = member("vision")
    first, second = (vision.open().rpartition("/")[2] for _ in range(2))
    page.open(vision.url, vision.token)
    page.find("#sessions td.id").click()
    vision.http.delete(f"/v1/sessions/{first}").raise_for_status()
    page.shows("#sessions tr.gone", first)
    assert page.each("#sessions td button", "e.disabled") == [True, False]
    page.press(f"End session {second}")
    vision.http.delete(f"/v1/sessions/{second}").raise_for_status()
    page.shows("#losses", "already ended")
    assert not page.find("#proceed").is_enabled()


def test_memory_and_the_buttons_are_on_a_screen_of_any_width(page, member):
    vision = member("a-long-name-" * 4)
    vision.http.post("/v1/sessions", json={"label": "train.py" * 25}).raise_for_status()
    vision.http.put("/v1/programs/mine", content=saved_program()).raise_for_status()
    with vision.connect():
        tw.publish("checkpoint" * 10, tw.ones(MIB))
    page.open(vision.url, vision.token)
    is_seen = "e.checkVisibility() && e.getBoundingClientRect().right <= document.documentElement.clientWidth"
    for pixels in 320, 390, 900, 1280:
        with page.width(pixels):
            assert page.each("th.memory, td.memory, td button", is_seen) == [True] * 10, pixels
            assert set(page.each("html, .rows", "e.scrollWidth - e.clientWidth")) == {0}, pixels


def test_a_program_shows_its_traffic(page, member):
    vision = member("vision")
    vision.connect()
    with tw.static.program_guard(tw.static.Program()) as program:
        program.output("y", tw.static.data("x", ("batch",)) + 1)
    tw.static.serve("mine", program, batch="batch")
    for feed in {"x": [1, 2, 3]}, {"x": [1]}, {}:
        vision.http.post("/v1/programs/mine/run", json={"feed": feed})
    page.open(vision.url, vision.token)
    assert [page.column("programs", title) for title in ("Requests", "Errors", "Mean batch")] == [["3"], ["1"], ["2.0"]]
    assert page.column("programs", "Mean latency")[0].endswith(" ms")
