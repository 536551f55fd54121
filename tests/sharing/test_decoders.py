"""Properties of the frame and program decoders. tests/fuzz runs the same targets under a coverage-guided fuzzer."""

import contextlib
import io
import itertools
import random

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwire as tw
from sharing.decoder_targets import SEEDS, damaged, frames, instruction, program, reader_of, saved_program
from sharing.members import Batches, batch
from tensorwire_shared import program_file, wire
from tensorwire_shared.errors import brief

pytestmark = pytest.mark.filterwarnings("ignore:Data type alias")  # NumPy's, on a damaged dtype name

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
pieces = st.lists(st.binary(min_size=1) | st.sampled_from([b"\xc6" * 70_000, b"\xdb" * 140_000]), max_size=3)


@given(st.lists(st.tuples(values, pieces), min_size=1, max_size=3), st.sampled_from([7, 4096, 1 << 20]), st.data())
def test_messages_arrive_whole_however_the_bytes_are_cut(messages, step, data):
    encode = data.draw(st.sampled_from([wire.frame, wire.pack]))  # the shortest bin is as good as bin 32
    reader = reader_of(b"".join(encode(part) for head, body in messages for part in (wire.pack(head), *body)), step)
    for header, body in messages:
        assert reader.header() == header
        target = memoryview(bytearray(sum(map(len, body))))
        middle = data.draw(st.integers(0, len(target)))
        reader.fill(target[:middle])
        reader.fill(target[middle:])
        assert target == b"".join(body)


@given(values, st.binary(min_size=1), st.data())
def test_a_message_that_is_cut_short_is_never_delivered(header, body, data):
    whole = wire.frame(wire.pack(header)) + wire.frame(body)
    reader = reader_of(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(tw.ProtocolError, match="has ended"):
        reader.header()
        reader.fill(memoryview(bytearray(len(body))))


@given(values.map(wire.pack) | st.binary())
def test_any_bytes_decode_or_raise_one_of_our_errors(data):
    for target in SEEDS:
        with contextlib.suppress(tw.TensorwireError):
            target(data)


def variants(target, count):
    rng = random.Random(0)
    for _ in range(count):
        data = rng.choice(SEEDS[target])
        for _ in range(rng.choice((1, 1, 2, 3))):
            data = damaged(data, rng)
        yield data


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_damaged_input_decodes_or_raises_one_of_our_errors(target):
    outcomes = set()
    for data in variants(target, 10_000 if target is instruction else 2000):
        try:
            outcomes.add(target(data))
        except tw.TensorwireError as error:
            outcomes.add(error.code)
            assert len(str(error)) < 2000
    assert len(outcomes) > 1
    assert None in outcomes or target is frames  # which reads until its input ends


def test_a_program_cut_anywhere_is_refused():
    whole = saved_program()
    assert b"".join(program_file.read(io.BytesIO(whole), "it").pieces()) == whole
    for length in range(len(whole)):
        with pytest.raises(tw.ProgramError, match="truncated"):
            program_file.read(io.BytesIO(whole[:length]), "it")


def test_a_server_outlives_damaged_programs_and_instructions(team):
    vision, logged = team.add("vision", "16MiB"), len(team.server.log())
    for data in variants(program, 300):
        reply = vision.http.put("/v1/programs/damaged", content=data)
        if reply.is_success:
            reply = vision.http.post("/v1/programs/damaged/run", json={"feed": {"x": [[1, 2]]}})
        assert reply.status_code < 500, data
    batches, rng, ids = Batches(vision), random.Random(0), itertools.count(10)
    put, add = ("put", 1, ("int8", (2,), "cpu", "NCHW"), b"\1\2"), wire.pack(("add", {}))
    seeds = [put, ("write", 1, add, 2, 1, (1,)), ("publish", 3, "name", b"", (1,)), ("unpack", 4, 1, (5,)), ("sync", 6)]
    for number in range(1, 41):
        instructions = [put]
        for seed in rng.choices(seeds, k=50):
            with contextlib.suppress(tw.TensorwireError, ValueError):  # what is not msgpack ends the connection
                instructions.append(wire.unpack(wire.pack(wire.unpack(damaged(wire.pack(seed), rng)))))
        instructions += [put, (add, total := next(ids), 1, 1), ("get", next(ids), total)]
        results = batches.send(batch(number, *instructions, acknowledged=number - 1), last=number)[0][3]
        assert results[-1][1][1] == b"\2\4"
    assert "Traceback" not in team.server.log()[logged:]


def test_a_value_in_a_message_is_short_whatever_it_is():
    deep = wire.unpack(b"\x91" * 1000 + b"\0")
    for value in deep, {"a": deep}, (bytes(1 << 20),), 10**5000, "\n" * 99, msgpack.ExtType(1, bytes(1 << 20)):
        assert len(brief(value)) <= 60
        assert brief(value).isprintable()
    assert [brief(value) for value in ("a", (1,), [1, None], {"a": b"b"})] == [
        "'a'",
        "(1,)",
        "[1, None]",
        "{'a': b'b'}",
    ]
