"""A running server follows its users file; users are kept apart; admins are not."""

import pytest

import tensorwire as tw
from sharing.decoder_targets import saved_program
from sharing.members import MIB, Batches, batch, command, refusal, until
from tensorwire_server import users_file

FEED = {"feed": {"x": [[1, 2]]}}


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_revoking_ends_one_users_sessions_and_frees_all_that_they_held(team, place, transport):
    vision, ops = team.add("vision"), team.add("ops", admin=True)
    ops.connect()
    kept = tw.arange(3) + 1
    tw.synchronize()
    before = ops.used(place, "used")
    vision.connect(transport)
    x = tw.ones(MIB)
    tw.publish("weights", x * 2)
    vision.http.put("/v1/programs/mine", content=saved_program()).raise_for_status()
    assert ops.used(place, "used") > before + 16 * MIB
    logged = len(team.server.log())

    users_file.revoke(team.path, "vision")
    until(lambda: "the token of 'vision' was revoked" in team.server.log()[logged:])  # with no request to prompt it
    assert refusal(vision.http.get("/v1/info")) == (401, "unauthenticated")
    with pytest.raises(tw.AuthenticationError, match="revoked"):
        x.sum().item()
    until(lambda: ops.used(place, "used") <= before)
    assert [session["user"] for session in ops.status()["sessions"]] == ["ops"]
    assert kept.numpy().tolist() == [1, 2, 3]


def test_revoking_stops_an_endless_loop(team, place):
    vision, ops = team.add("vision"), team.add("ops", admin=True)
    before = ops.used(place, "used")
    vision.connect()
    endless = tw.jit(lambda x: tw.static.while_loop(lambda x: x[0] > 0, lambda x: [x + 1], [x])[0])
    result = endless(tw.ones(1000))
    until(lambda: ops.status()["ops"] > 1000 and ops.status()["sessions"][0]["state"] == "busy")
    users_file.revoke(team.path, "vision")
    until(lambda: ops.used(place, "used") <= before)
    with pytest.raises(tw.AuthenticationError):
        result.numpy()


def test_a_name_that_is_given_again_inherits_nothing(team):
    first = team.add("vision")
    session = first.open()
    first.connect()
    tw.publish("weights", tw.ones(2))
    team.path.write_text(team.path.read_text().replace(*map(users_file.digest_of, (first.token, "second"))))
    second = team.holding("second")
    assert second.status()["published"] == second.status()["sessions"] == []
    assert second.http.post(f"{session}/heartbeat").status_code == 404
    assert first.http.get("/v1/info").status_code == 401


def test_a_new_limit_or_role_applies_to_open_sessions(team):
    vision = team.add("vision", "16MiB")
    vision.connect()
    x = tw.ones(MIB)
    tw.synchronize()
    team.path.write_text(team.path.read_text().replace("16MiB", "4MiB").replace("false", "true"))
    assert vision.status()["admin"]
    with pytest.raises(tw.OutOfMemoryError, match=r"0 B of your 4\.0 MiB is free"):
        tw.ones(1).item()
    assert x.numpy().sum() == MIB
    del x
    assert tw.ones(1).item() == 1


@pytest.mark.parametrize(
    ("meanwhile", "cause"), [("", "it is empty"), ("[users.vision", "is not valid"), (None, "cannot read")]
)
def test_a_file_caught_half_saved_costs_nobody_anything(team, meanwhile, cause):
    vision = team.add("vision")
    vision.connect()
    x, text, logged = tw.arange(3), team.path.read_text(), len(team.server.log())
    team.path.unlink() if meanwhile is None else team.path.write_text(meanwhile)
    for _ in range(3):
        assert vision.status()["user"] == "vision"
    assert cause in team.server.log()[logged:]
    team.path.write_text(text)
    assert team.add("speech").status()["user"] == "speech"
    assert x.numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("admin", [False, True])
def test_nobody_reaches_into_another_users_session(team, admin):
    vision, speech = team.add("vision"), team.add("speech", admin=admin)
    rest, stream = vision.open(), vision.connect()
    tensor = vision.http.post(f"{rest}/tensors", json={"data": [4, 2]}).json()["id"]
    x = tw.asarray([7])
    valid = {"json": {"inputs": [1, 2]}, "params": {"connection": 99}}
    routes = [
        (method, path)
        for path, methods in vision.http.get("/openapi.json").json()["paths"].items()
        for method in methods
        if "{session}" in path and not (admin and path.endswith("{session}"))
    ]
    assert len(routes) >= 10
    for method, path in routes:
        request = {"json": {"through": 99}} if path.endswith("cancel") else valid
        replies = [
            speech.http.request(method, path.format(session=id, tensor=tensor, name="add"), **request)
            for id in ("0" * 16, rest.rpartition("/")[2], stream.id)
        ]
        assert {refusal(reply) for reply in replies} == {(404, "session_lost")}, path
    assert vision.http.get(f"{rest}/tensors/{tensor}/data").json()["data"] == [4, 2]
    assert (x + 1).item() == 8


def test_an_id_means_nothing_in_another_session(team):
    vision, speech = team.add("vision"), team.add("speech")
    tensor = vision.http.post(f"{vision.open()}/tensors", json={"data": [4, 2]}).json()["id"]
    assert refusal(speech.http.get(f"{speech.open()}/tensors/{tensor}/data")) == (404, "not_found")
    assert refusal(speech.http.post("/v1/ops/abs", json={"inputs": [{"id": tensor}]})) == (404, "not_found")
    vision.connect()
    x = tw.asarray([7])
    tw.synchronize()
    ((*_, results),) = Batches(speech).send(batch(1, *range(5, 10), *[("get", 100 + n, n) for n in range(10)]))
    assert [failure[1] for failure, _ in results] == ["not_found"] * 10
    assert x.item() == 7


def test_published_names_are_each_users_own(team):
    vision, speech = team.add("vision"), team.add("speech")
    with vision.connect():
        tw.publish("weights", tw.asarray([1]))
    with speech.connect():
        assert tw.published() == []
        for reach in tw.lookup, tw.unpublish:
            with pytest.raises(tw.NotFoundError):
                reach("weights")
        tw.publish("weights", tw.asarray([2]))
    for owner in "vision", "nobody":
        assert refusal(speech.http.delete("/v1/published/weights", params={"user": owner})) == (403, "forbidden")
    assert speech.http.delete("/v1/published/weights").status_code == 204
    with vision.connect():
        assert tw.lookup("weights").item() == 1


def test_programs_are_each_users_own_unless_the_server_was_started_with_them(team):
    vision, speech = team.add("vision"), team.add("speech", admin=True)
    vision.http.put("/v1/programs/mine", content=saved_program()).raise_for_status()
    assert speech.http.get("/v1/programs").json() == {"programs": ["common"]}
    for method, path in ("GET", ""), ("DELETE", ""), ("POST", "/run"):
        assert refusal(speech.http.request(method, f"/v1/programs/mine{path}", json=FEED)) == (404, "not_found")
    speech.http.put("/v1/programs/mine", content=saved_program(width=3)).raise_for_status()
    for member, name in (vision, "mine"), (vision, "common"), (speech, "common"):
        assert member.http.post(f"/v1/programs/{name}/run", json=FEED).json()["outputs"]["y"]["data"] == [[3, 5]]
    for method in "PUT", "DELETE":
        assert refusal(speech.http.request(method, "/v1/programs/common", content=saved_program()))[0] == 403


def test_status_and_metrics_show_other_users_only_to_an_admin(team):
    vision, speech, ops = team.add("vision"), team.add("speech"), team.add("ops", admin=True)
    session = vision.connect()
    tw.publish("weights", tw.ones(2))
    for path, words in ("/v1/status", ["vision", session.id, "weights"]), ("/metrics", ["vision"]):
        assert not any(word in speech.http.get(path).text for word in words)
        assert all(word in ops.http.get(path).text for word in words)


def test_an_admin_closes_sessions_and_removes_published_tensors(team, place):
    vision, ops = team.add("vision"), team.add("ops", admin=True)
    session = vision.connect()
    x = tw.ones(MIB)
    tw.publish("run 1/../weights", x)
    address = {"TENSORWIRE_URL": ops.url, "TENSORWIRE_TOKEN": ops.token}
    assert command("sessions", "close", session.id, **address).returncode == 0
    with pytest.raises(tw.SessionLostError):
        x.numpy()
    assert vision.used(place) >= 8 * MIB
    assert command("unpublish", "run 1/../weights", "--user", "vision", **address).returncode == 0
    assert vision.used(place) == 0


def test_random_state_is_per_session(team):
    vision = team.add("vision")
    with vision.connect():
        tw.random.seed(7)
        expected = [tw.random.normal(4).numpy().tolist() for _ in range(2)]
    vision.connect()
    tw.random.seed(7)
    drawn, unseeded = [tw.random.normal(4).numpy().tolist()], []
    for member in vision, team.add("speech"):
        with member.connect():
            unseeded.append(tw.random.normal(4).numpy().tolist())
            tw.random.seed(8)
    assert [*drawn, tw.random.normal(4).numpy().tolist()] == expected
    assert len({tuple(values) for values in expected + unseeded}) == 4


@pytest.mark.parametrize("size", [5, 5000, MIB])
def test_empty_never_shows_old_memory(team, size):
    for member in team.add("vision"), team.add("speech"):
        member.connect()
        for _ in range(3):
            assert not tw.empty(size).numpy().any()
            secret = tw.full(size, 42.0)
            assert not tw.empty_like(secret + 1).numpy().any()
            del secret
