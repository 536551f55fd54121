"""`tensorwire files`, and the routes under it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from laptop.homes import KIB, MIB, noise
from relay import DOWN, UP, Relay
from sharing.members import command, refusal, until


def ran(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_files_and_folders_go_up_and_come_back(homes, tmp_path):
    user = homes.add(disk="1GiB")
    contents = {"a b#?%.txt": b"text", "empty": b"", "deep/größe.bin": noise(3 * MIB).tobytes()}
    for name, data in contents.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(data)
    ran(user.files("put", tmp_path / "set"))
    assert ran(user.files("put", tmp_path / "set/empty", "set/deep")) == "put set/deep/empty\n"
    listed = user.files("list", "set")
    assert [line[30:] for line in ran(listed).splitlines()] == ["a b#?%.txt", "deep/", "empty"]
    assert listed.stderr == "You use 3.0 MiB of 1.0 GiB.\n"
    ran(user.files("get", "set", tmp_path / "back"))
    back = {str(p.relative_to(tmp_path / "back")): p.read_bytes() for p in tmp_path.glob("back/**/*") if p.is_file()}
    assert back == contents | {"deep/empty": b""}
    assert "takes --recursive" in user.files("remove", "set").stderr
    ran(user.files("remove", "set/deep/empty", "set/deep/größe.bin"))
    assert [e["name"] for e in json.loads(ran(user.files("list", "set", "--json")))["entries"]] == [
        "a b#?%.txt",
        "empty",
    ]
    ran(user.files("remove", "-r", "set"))
    assert user.listing() | {"entries": user.names()} == {
        "entries": ["common"],
        "more": False,
        "unreadable": [],
        "used": 0,
        "limit": 1 << 30,
    }


def test_mistakes_get_one_line(homes, server, tmp_path):
    user = homes.add(disk="1MiB")
    (tmp_path / "big").write_bytes(bytes(20 * MIB))
    with Relay(homes.server.port) as relay:
        cases = {
            "of your 1.0 MiB is free": user.files("put", tmp_path / "big", url=relay.url),
            "No such file": user.files("put", tmp_path / "absent"),
            "no such file": user.files("get", "absent", tmp_path),
            "read-only": user.files("put", tmp_path / "big", "common/"),
            "outside your folder": user.files("list", ".."),
            "--data-dir": command("files", "list", "--url", server.url),
            "needs a token": command("files", "list", "--url", user.url),
        }
        assert relay.carried[UP] < 16 * KIB
    for cause, done in cases.items():
        assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["big"]


def test_copies_go_on_from_where_they_were_cut(homes, tmp_path):
    user, data = homes.add(), noise(24 * MIB).tobytes()
    (tmp_path / "x").write_bytes(data)
    with Relay(homes.server.port, rate=40 * MIB) as relay:
        for direction, arguments in (UP, ("put", tmp_path / "x")), (DOWN, ("get", "x", tmp_path / "y")):
            relay.cut_after(*[4 * MIB] * 5, direction=direction)
            ran(user.files(*arguments, url=relay.url))
            assert relay.carried[direction] < 1.5 * len(data)
        assert relay.cuts == 10
    assert (tmp_path / "y").read_bytes() == data


def test_a_range_of_another_version_gives_the_whole_file(homes):
    http = homes.add().http
    http.put("/v1/files/x.html", content=b"<script>").raise_for_status()
    headers = http.get("/v1/files/x.html").headers
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")
    rest = {"Range": "bytes=4-", "If-Range": headers["etag"]}
    assert http.get("/v1/files/x.html", headers=rest).content == b"ipt>"
    http.put("/v1/files/x.html", content=b"replaced").raise_for_status()
    assert http.get("/v1/files/x.html", headers=rest).content == b"replaced"


def test_a_long_listing_comes_in_pages(homes):
    for n in range(2100):
        (homes.common / f"{n:04}").touch()
    user = homes.add()
    assert user.listing("common")["more"]
    assert [line[-4:] for line in ran(user.files("list", "common")).splitlines()] == [f"{n:04}" for n in range(2100)]


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "%2E%2E/%2E%2E/tensorwire-format", (403, "forbidden")),
        ("GET", "/etc/hostname", (403, "forbidden")),
        ("GET", "a%00b", (400, "invalid_argument")),
        ("GET", "common", (400, "invalid_argument")),
        ("PUT", "x" * 300, (400, "invalid_argument")),
        ("PUT", "", (400, "invalid_argument")),
        ("PUT", "folder/", (400, "invalid_argument")),
        ("PUT", "x?offset=5", (400, "invalid_argument")),
        ("PUT", "x?upload=12345678&offset=5", (409, "cancelled")),
        ("DELETE", "common/x", (403, "forbidden")),
        ("DELETE", "%2E?recursive=true", (400, "invalid_argument")),
        ("DELETE", "absent", (404, "no_such_file")),
    ],
)
def test_requests_that_are_refused(homes, method, path, expected):
    assert refusal(homes.add().http.request(method, f"/v1/files/{path}")) == expected


def test_a_part_that_curl_resumes_is_not_taken_for_the_file(homes):
    user = homes.add()
    user.http.put("/v1/files/x", content=b"whole").raise_for_status()
    assert user.http.put("/v1/files/x", content=b"le", headers={"Content-Range": "bytes 3-4/5"}).status_code == 400
    assert (user.http.get("/v1/files/x").content, user.http.head("/v1/files/x").status_code) == (b"whole", 200)


def test_no_file_is_left_out_in_silence(homes, tmp_path):
    user, shot = homes.add(), "9.41\u202fPM.png"
    (tmp_path / "shots").mkdir()
    (tmp_path / "shots" / shot).write_bytes(b"x")
    ran(user.files("put", tmp_path / "shots"))
    (user.folder / "files/shots/gone").symlink_to("nowhere")
    (user.folder / "files/shots/caf\udce9").touch()
    done = user.files("get", "shots", tmp_path / "back")
    assert done.returncode == 1 and "shots/caf" in done.stderr and "shots/gone" in done.stderr
    assert [path.name for path in (tmp_path / "back").iterdir()] == [shot]


def test_a_folder_is_merged_into_another_only_when_asked(homes, tmp_path):
    user = homes.add()
    for run in "one", "two":
        (tmp_path / run).mkdir()
        (tmp_path / run / "last").write_text(run)
    ran(user.files("put", tmp_path / "one", "runs"))
    assert "write runs/ to put two inside" in user.files("put", tmp_path / "two", "runs").stderr
    assert user.http.get("/v1/files/runs/last").text == "one"
    ran(user.files("put", f"{tmp_path}/two/.", "runs"))
    assert user.http.get("/v1/files/runs/last").text == "two"


def test_a_lost_last_reply_costs_no_second_upload(homes, tmp_path):
    user = homes.add()
    (tmp_path / "x").write_bytes(noise(20 * MIB).tobytes())
    with Relay(homes.server.port, 0, 40 * MIB) as relay, ThreadPoolExecutor(1) as pool:
        putting = pool.submit(user.files, "put", tmp_path / "x", url=relay.url)
        until(lambda: relay.carried[UP] > MIB)
        relay.cut_after(0, direction=DOWN)
        ran(putting.result())
    assert relay.carried[UP] < 22 * MIB and user.names() == ["common", "x"]


def test_a_replaced_file_keeps_its_mode_and_its_links(homes):
    user = homes.add()
    user.http.put("/v1/files/real", content=b"old").raise_for_status()
    (user.folder / "files/real").chmod(0o600)
    (user.folder / "files/latest").symlink_to("real")
    (user.folder / "files/out").symlink_to(homes.common)
    user.http.put("/v1/files/latest", content=b"new").raise_for_status()
    assert (user.http.get("/v1/files/real").content, (user.folder / "files/real").stat().st_mode & 0o777) == (
        b"new",
        0o600,
    )
    assert user.http.delete("/v1/files/out").status_code == 204 and homes.common.is_dir()
