"""Saved programs."""

from pathlib import Path

import msgpack
import numpy as np
import pytest

import tensorwire as tw
from tensorwire.static import Executor, Program, cond, data, program_guard, while_loop

VERSION_1 = Path(__file__).with_name("version-1.twp")  # never write it again: it stands for files that users hold


def changed(**fields):
    return msgpack.packb({**msgpack.unpackb(VERSION_1.read_bytes()), **fields})


def test_a_version_1_file_still_loads_and_runs(any_session):
    """It holds y = (x @ [[1, 2], [3, 4]] + [0.5, -0.5]) * 2 ** n, negated if its sum is below zero, and a counter."""
    program = Program.load(VERSION_1)
    for calls, (x, n, expected) in enumerate(
        [([[1, 1], [0, 1]], 0, [[4.5, 5.5], [3.5, 3.5]]), ([[-1, 0]], 3, [[4, 20]])]
    ):
        y, count = Executor().run(program, {"x": x, "n": n}, ["y", "calls"])
        assert (y.dtype, y.tolist(), count.item()) == (np.float32, expected, calls + 8)
    sparse, array, noise = Executor().run(program, fetch_list=["sparse", "array", "noise"])
    assert sparse.numpy().tolist() == [[3, 4], [0, 0], [1, 2]]
    assert [(item.dtype, item.tolist()) for item in array] == [(np.uint64, [2**64 - 1]), (tw.bfloat16, [1.5, 1.5])]
    assert noise.shape == (3,) and all((noise >= 2) & (noise < 3))


def test_saved_program_with_feeds_and_blocks(any_session, program, tmp_path):
    with program_guard(program):
        n = data("n", (), "int64")
        _, power = while_loop(lambda i, p: i < n, lambda i, p: (i + 1, p * 2), (tw.zeros((), "int64"), tw.ones(())))
        program.output("y", cond(power > 10, lambda: -power, lambda: power))
    assert tw.AttrKind.BLOCK in {attr.kind for op in program.ops for attr in op.attrs.values()}
    program.save(tmp_path / "power.twp")
    loaded = Program.load(tmp_path / "power.twp")
    assert [Executor("cpu").run(loaded, {"n": n}, ["y"])[0].item() for n in (0, 3, 5)] == [1, 8, -32]
    assert str(loaded) == str(program)


def test_weights_are_saved_and_go_to_the_executors_place(server, program, place, other, tmp_path):
    path = tmp_path / "model.twp"
    with tw.connect(server.url):
        weight = tw.asarray([1.0, 2.0])
        with program_guard(program):
            weight *= 2
            program.output("weight", weight)
        Executor().run(program)
        program.save(path)
    with tw.connect(server.url):
        loaded = Program.load(path)
        for where, expected in (other, [4, 8]), (place, [8, 16]):
            (result,) = Executor(where).run(loaded, fetch_list=["weight"], return_numpy=False)
            assert (result.place, result.tolist()) == (where, expected)
        loaded.save(path)
        assert Executor().run(Program.load(path), fetch_list="weight")[0].tolist() == [16, 32]
    fields = msgpack.unpackb(path.read_bytes())
    assert (fields["format"], fields["version"]) == ("tensorwire-program", 1)


def test_empty_large_and_strided_weights(session, program, tmp_path):
    arrays = [np.zeros((0, 2)), np.arange(300_000.0), np.arange(6).reshape(2, 3).T]
    eager = list(map(tw.asarray, arrays))
    with program_guard(program):
        program.output("all", tw.TensorArray([tw.asarray(x) + y for x, y in zip(arrays, eager)]))
    program.save(tmp_path / "p.twp")
    for got, array in zip(Executor().run(Program.load(tmp_path / "p.twp"), fetch_list="all")[0], arrays, strict=True):
        np.testing.assert_array_equal(got, array * 2, strict=True)


def test_a_file_cut_anywhere_is_reported_as_truncated(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "cut.twp"
    for size in [*range(40), *range(40, len(whole), 13), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(tw.ProgramError, match=r"cut\.twp.*truncated"):
            Program.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"\x93NUMPY\x01\x00", "not a Tensorwire program"),
        (lambda: b'{"format": "tensorwire-program"}', "not a Tensorwire program"),
        (lambda: msgpack.packb([1, 2]), "not a Tensorwire program"),
        (lambda: changed(format="other"), "not a Tensorwire program"),
        (lambda: changed(version=3), "version 3.*newer"),
        (lambda: VERSION_1.read_bytes() + b"\0", "damaged"),
        (lambda: changed(block=b"\xc1"), "damaged"),
        (lambda: changed(weights=[]), "damaged"),
        (lambda: changed(feeds={}), "damaged"),
        (lambda: changed(outputs={"y": ["tensor", [9999], 0]}), "damaged"),
        (lambda: changed(writes=[[0, 0]]), "damaged"),
        (lambda: changed(draws=-1), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_newer_and_damaged_files(tmp_path, content, message):
    (tmp_path / "bad.twp").write_bytes(content())
    with pytest.raises(tw.ProgramError, match=rf"bad\.twp.*{message}"):
        Program.load(tmp_path / "bad.twp")


def test_a_changed_byte_gives_a_program_or_a_tensorwire_error(tmp_path):
    whole, path, rng, refused = VERSION_1.read_bytes(), tmp_path / "changed.twp", np.random.default_rng(0), 0
    for position in rng.integers(len(whole), size=400):
        path.write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        try:
            assert str(Program.load(path)).startswith("program:")
        except tw.TensorwireError:
            refused += 1
    assert refused > 200
