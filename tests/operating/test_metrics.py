"""/metrics and /v1/status: the right numbers, and only the viewer's own."""

import time

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorwire as tw

MIB = 1 << 20


def scrape(team, token):
    """Each metric's samples, by the values of their labels in alphabetical order of label."""
    response = team.get("/metrics", token).raise_for_status()
    metrics = {}
    for family in text_string_to_metric_families(response.text):
        for sample in family.samples:
            labels = tuple(value for _, value in sorted(sample.labels.items()))
            metrics.setdefault(sample.name.removeprefix("tensorwire_"), {})[labels] = sample.value
    return metrics


def test_they_count_memory_sessions_ops_bytes_and_errors(team, place, other):
    token = team.add("vision", "64MiB")
    with team.connect(token):
        large, small = tw.asarray(np.ones(MIB // 4)), tw.asarray(np.ones(100), device=other)
        doubled = large + large
        doubled.numpy(), small.numpy()
        with pytest.raises(tw.OutOfMemoryError):
            tw.ones(100 * MIB), tw.synchronize()
        metrics = scrape(team, token)
        assert metrics["memory_used_bytes"] == {(place,): 4 * MIB, (other,): 800}
        assert metrics["memory_limit_bytes"] == {(place,): 1024 * MIB, (other,): 1024 * MIB}
        assert metrics["user_memory_used_bytes"] == {(place, "vision"): 4 * MIB, (other, "vision"): 800}
        assert metrics["user_memory_limit_bytes"][place, "vision"] == 64 * MIB
        assert (metrics["sessions"], metrics["queue_depth"]) == ({("vision",): 1}, {("vision",): 0})
        assert metrics["uploaded_bytes_total"] == metrics["downloaded_bytes_total"] == {("vision",): 2 * MIB + 800}
        assert metrics["errors_total"] == {("out_of_memory", "vision"): 1}
        assert metrics["ops_total"] == {("vision",): 2}
    after = scrape(team, token)
    assert (after["sessions"], after["ops_total"]) == ({("vision",): 0}, {("vision",): 2})


def test_an_op_with_no_session_counts_too(team):
    token = team.add("vision")
    body, headers = {"inputs": [{"data": [1.0, 2.0]}, 1]}, {"Authorization": f"Bearer {token}"}
    httpx.post(f"{team.server.url}/v1/ops/add", json=body, headers=headers).raise_for_status()
    state = team.get("/v1/status", token).json()
    assert (state["ops"], state["bytes_in"], state["bytes_out"], state["sessions"]) == (1, 16, 16, [])


def test_queue_depth_shows_work_that_is_running(team):
    token = team.add("vision")
    session = team.connect(token)
    endless = tw.jit(lambda x: tw.static.while_loop(lambda x: x > 0, lambda x: [x * 1.0], [x]))
    endless(tw.ones(()))
    while not scrape(team, token)["queue_depth"]["vision",]:
        time.sleep(0.02)
    assert team.get("/v1/status", token).json()["sessions"][0]["state"] == "busy"
    httpx.delete(f"{team.server.url}/v1/sessions/{session.id}", headers={"Authorization": f"Bearer {token}"})
    session.close()


def test_a_user_sees_only_their_own_and_an_admin_everyones(team):
    vision, ops = team.add("vision"), team.add("ops", admin=True)
    with team.connect(team.add("speech")):
        tw.publish("vocabulary", tw.ones(4))
        for path in "/metrics", "/v1/status":
            assert "speech" not in team.get(path, vision).text
            assert "speech" in team.get(path, ops).text
            assert httpx.get(team.server.url + path).status_code == 401


def test_refused_requests_are_counted_for_an_admin(team):
    vision, ops = team.add("vision"), team.add("ops", admin=True)
    team.get("/v1/status", "wrong"), team.get("/nowhere", vision)
    before = scrape(team, ops)["http_errors_total"]
    team.get("/v1/status", "wrong"), team.get("/v1/status", "wrong"), team.get("/nowhere", vision)
    assert scrape(team, ops)["http_errors_total"] == before | {
        ("401",): before["401",] + 2,
        ("404",): before["404",] + 1,
    }
    assert "http_errors_total" not in scrape(team, vision)


def test_a_name_stays_inside_its_label(team):
    name = 'a"} 9 \\n {é'
    assert scrape(team, team.add(name))["sessions"] == {(name,): 0}
