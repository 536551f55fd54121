"""The users file, and the commands that edit it."""

import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorwire as tw
from sharing.members import command
from tensorwire_server import users_file
from tensorwire_server.users_file import Entry, digest_of
from tensorwire_shared.limits import parse_size

FORMAT_1 = Path(__file__).with_name("users-format-1.toml")
TEXT = FORMAT_1.read_text("utf-8")
USERS = {
    "ops": Entry(digest_of("example-ops"), {}, True),
    "vision": Entry(digest_of("example-vision"), {"default": 8 << 30}, False),
    "données lab": Entry(digest_of("example-lab"), {"default": 500_000_000, "gpu:0": 3 << 29, "gpu:1": 1 << 20}, False),
}
OPS, VISION = (USERS[name].digest for name in ("ops", "vision"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "our users.toml"


def test_a_file_of_format_1_opens_whole():
    assert users_file.read(FORMAT_1) == USERS
    lab = users_file.read(FORMAT_1)["données lab"]
    assert [lab.limit(tw.Place(name)) for name in ("cpu", "cuda", "gpu:1")] == [500_000_000, 3 << 29, 1 << 20]


def test_add_list_and_revoke(path):
    added = command("token", "add", "vision", "--users", path, "--memory", "8GiB")
    admin = command("token", "add", "ops", "--admin", "--memory", "1G", "--memory", "cuda=2G", TENSORWIRE_USERS=path)
    (token,), (admin_token,) = added.stdout.split(), admin.stdout.split()
    assert users_file.read(path) == {
        "vision": Entry(digest_of(token), {"default": 8 << 30}, False),
        "ops": Entry(digest_of(admin_token), {"default": 1 << 30, "gpu:0": 2 << 30}, True),
    }
    assert token not in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert command("token", "list", "--users", path).stdout.splitlines() == [
        "NAME    ROLE   MEMORY",
        "vision  user   8.0 GiB",
        "ops     admin  1.0 GiB, gpu:0=2.0 GiB",
    ]
    revoked = command("token", "revoke", token, "--users", path)
    assert (revoked.returncode, revoked.stderr) == (0, "revoked the token of 'vision'\n")
    again = command("token", "revoke", token, "--users", path)
    assert again.returncode == 1
    assert "no such user; it has ['ops']" in again.stderr
    assert token not in again.stderr


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(TEXT.encode("utf-8-sig"), id="byte order mark"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(TEXT.rstrip().encode(), id="no last newline"),
        pytest.param(TEXT.replace("\n", "  \n\t").encode(), id="indented"),
        pytest.param(TEXT.replace("format = 1\n", "").encode(), id="no format"),
        pytest.param(TEXT.replace(OPS, f" {OPS.upper()} ").encode(), id="pasted hash"),
        pytest.param(TEXT.replace('"8GiB"', "'8 gib'").replace('"gpu:0"', "CUDA").encode(), id="other spellings"),
    ],
)
def test_files_as_editors_save_them(path, saved):
    path.write_bytes(saved)
    assert users_file.read(path) == USERS
    token = users_file.add(path, " speech.en ", [], False)
    users_file.revoke(path, "vision")
    left = {name: entry for name, entry in USERS.items() if name != "vision"}
    assert users_file.read(path) == left | {"speech.en": Entry(digest_of(token), {}, False)}
    assert "# Two GPUs of different sizes" in path.read_text("utf-8")


@pytest.mark.parametrize(
    "text",
    [
        f'users.ops.token_sha256 = "{OPS}"\nusers.ops.admin = true\nusers.vision.token_sha256 = "{VISION}"',
        f'[users]\nops = {{ token_sha256 = "{OPS}", admin = true }}\nvision.token_sha256 = "{VISION}"',
        f'[users.vision]\ntoken_sha256 = "{VISION}"\n[users.ops]\ntoken_sha256 = "{OPS}"\nadmin = true\n'
        '[users.vision.memory]\ncpu = "1G"',
    ],
    ids=["dotted keys", "inline tables", "out of order"],
)
def test_other_toml_layouts_can_be_edited(path, text):
    path.write_text(text)
    token = users_file.add(path, "speech", ["1G, gpu=2G"], False)
    users_file.revoke(path, "vision")
    speech = Entry(digest_of(token), {"default": 1 << 30, "gpu:0": 2 << 30}, False)
    assert users_file.read(path) == {"ops": USERS["ops"], "speech": speech}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TEXT.encode("utf-16"), "must be saved as UTF-8"),
        (TEXT.encode("latin-1"), "must be saved as UTF-8"),
        (TEXT.replace('"8GiB"', "8GiB").encode(), "line 11"),
        (TEXT.replace('"8GiB"', "8.5").encode(), "user 'vision': 8.5 is not a size"),
        (TEXT.replace("true", '"false"').encode(), "user 'ops': admin must be true or false"),
        (TEXT.replace("memory =", "memroy =").encode(), "user 'vision': the fields are"),
        (TEXT.replace('"gpu:1"', "tpu").encode(), "'tpu' is not a place"),
        (TEXT.replace('"gpu:1"', "cuda").encode(), "two gpu:0 limits"),
        (TEXT.replace("[users.ops]", "[ops]").encode(), r"table \[users.NAME\], unlike 'ops'"),
        (TEXT.replace("format = 1\n", "format = 2\n").encode(), "its format is 2"),
        (TEXT.replace(VISION, OPS).encode(), "the same token"),
        (TEXT.replace(OPS, "tw_secret").encode(), "64 hex digits"),
        (TEXT.replace(f'"{OPS}"', "tw_secret").encode(), "line 5"),
        (f'users = {{ ops = {{ token_sha256 = "{OPS}" }} }}'.encode(), "as it is laid out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_and_left_alone(path, saved, cause):
    path.write_bytes(saved)
    with pytest.raises(tw.InvalidArgumentError, match=cause) as caught:
        users_file.add(path, "speech", [], False)
    assert str(path) in str(caught.value)
    assert "tw_secret" not in str(caught.value)
    assert path.read_bytes() == saved
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "memory", "cause"),
    [
        ("ops", [], "already has the user 'ops'"),
        (" ", [], "printable characters"),
        ("a\n[users.b]", [], "printable characters"),
        ("speech", ["lots"], "'lots' is not a size"),
        ("speech", ["1,5GiB"], "two default limits"),
        ("speech", ["tpu=1G"], "'tpu' is not a place"),
    ],
)
def test_a_bad_addition_changes_nothing(path, name, memory, cause):
    path.write_text(TEXT, "utf-8")
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        users_file.add(path, name, memory, False)
    assert path.read_text("utf-8") == TEXT


def test_a_name_stays_text(path):
    names = ['a"] admin = true #', "b\\n", "c.d", "users", "語"]
    for name in names:
        users_file.add(path, name, [], False)
    assert [(name, entry.admin) for name, entry in users_file.read(path).items()] == [(name, False) for name in names]
    for name in names:
        users_file.revoke(path, name)
    assert users_file.read(path, may_be_empty=False) == {}


def test_an_edit_keeps_the_mode_and_goes_through_a_link(path):
    path.write_text(TEXT, "utf-8")
    path.chmod(0o640)
    (link := path.with_name("link.toml")).symlink_to(path)
    users_file.add(link, "speech", [], False)
    assert link.is_symlink()
    assert path.read_text("utf-8").startswith(TEXT)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_edits_at_once_lose_none(path):
    with ThreadPoolExecutor(8) as pool:
        tokens = list(pool.map(lambda n: users_file.add(path, f"user{n}", [], False), range(16)))
    assert {entry.digest for entry in users_file.read(path).values()} == set(map(digest_of, tokens))


def test_a_server_does_not_start_without_its_file(path):
    started = command("serve", "--port", 0, "--places", "cpu", "--users", path)
    assert started.returncode == 1
    assert f"cannot read the users file {path}: No such file" in started.stderr


def test_sizes():
    sizes = {"8GiB": 8 << 30, " 8 g ": 8 << 30, "8Gi": 8 << 30, "4.1GB": 4_100_000_000, ".5k": 512, "0": 0, 7: 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in "", "-1G", "1.5", "1e9", "8,5G", "9" * 400, True:
        with pytest.raises(tw.InvalidArgumentError, match="is not a size"):
            parse_size(text)
