"""The core issues ops on bare values, for a front end with views and a tape of its own."""

import types

import numpy as np
import pytest

import tensorwire as tw
from tensorwire.core import transfer
from tensorwire.core.recording import Recording
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire_shared import instructions, wire
from tensorwire_shared.caches import Cache
from tensorwire_shared.specs import spec_of


def test_a_session_runs_ops_and_writes_on_values(session, place):
    storage = types.SimpleNamespace(value=transfer.upload(session, np.arange(3.0), spec_of((3,), tw.float64, place)))
    (total,) = session.emit("sum", session.emit("multiply", [storage.value, 2], {}), {})
    draft = session.draft("add", [storage.value, total], {})
    session.overwrite(draft, [storage.value], [(storage, "value", draft.results[0])])
    assert transfer.download([storage.value])[0].tolist() == [6, 7, 8]
    assert session.stats().tensors == 2


def test_a_recording_takes_the_same_calls(session):
    recording = Recording()
    x = recording.new_parameter(spec_of((None,), tw.float32))
    recording.emit("exp", [x], {})
    (total,) = recording.emit("sum", recording.emit("multiply", [x, 2], {}), {})
    assert [op.name for op in recording.block([x], [total]).ops] == ["multiply", "sum"]
    with pytest.raises(tw.ProgramError, match="symbolic"):
        session.emit("exp", [total], {})


@pytest.mark.parametrize("other", [2, 300, -1, 2**63, 2**70, 0.5, True, 1j, "tensor", "tracked"])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
@pytest.mark.parametrize("name", ["add", "less", "matmul"])
def test_the_fast_path_agrees_with_the_general_one(session, name, dtype, other):
    x, y = tw.ones(2, dtype), tw.ones(2)
    y.stop_gradient = other != "tracked"

    def outcome(issue):
        with session.channel._lock:
            try:
                out = issue(x, y if isinstance(other, str) else other)
            except tw.TensorwireError as error:
                return repr(error)
            call, _, *operands = next(item for item in session.queue[::-1] if type(item) is not int)
            return wire.pack([call, operands]), out._value.spec, repr(out.grad_node), out.tolist()

    if name != "matmul":
        apply(name, x, 1)
    assert outcome(lambda *xs: dispatch(name, xs, {})[0]) == outcome(lambda *xs: apply(name, *xs))


@pytest.mark.parametrize("kind", instructions.Control.__args__)
def test_an_instruction_survives_the_wire(kind):
    sent = kind(*range(len(kind._fields)))
    received = instructions.decode(wire.unpack(wire.pack(instructions.encode(sent))))
    assert (type(received), received) == (kind, sent)


def test_a_cache_drops_the_entry_that_was_put_or_recalled_longest_ago():
    cache = Cache(2)
    for key in "ab":
        cache.put(key, key.upper())
    assert (cache.recall("a"), cache.recall("z"), cache.put("c", "C")) == ("A", None, "C")
    assert list(cache) == ["a", "c"]
