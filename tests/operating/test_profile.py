"""tw.profile, and what a repr downloads."""

import itertools
import json
import sys
import threading

import numpy as np
import pytest

import tensorwire as tw
from relay import Relay


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def counts(totals):
    return {name: total.calls for name, total in totals.items()}


def test_it_counts_the_ops_and_bytes_of_its_block_only(any_session):
    x = tw.ones((64, 64))
    x @ x, x + 1  # cached ops take a shorter path
    with tw.profile() as p:
        for _ in range(3):
            y = x @ x + 1
        tw.asarray(np.ones(10)), tw.asarray(np.ones(1 << 18))
        assert (y.numpy() == 65).all()
    (x @ x).numpy()
    assert counts(p.ops) == {"matmul": 3, "add": 3}
    assert (p.bytes_up, p.bytes_down) == (80 + (2 << 20), 64 * 64 * 8)
    assert 0 < sum(total.seconds for total in p.ops.values()) < p.seconds


def test_it_names_each_line_that_waited(session, other):
    x, expected = tw.arange(4.0), {}
    with tw.profile() as p:
        for _ in range(5):
            y = x * 2 + 1
            _, expected[here()] = float(y.sum()), 5
        _, expected[here()] = bool(y[0] > 0), 1
        _, expected[here()] = y[y > 3], 1
        _, expected[here()] = repr(y), 1
        _, expected[here()] = y.copy_to(other), 1
        _, expected[here()] = tw.asarray(np.ones(1 << 18)), 1
        _, expected[here()] = tw.synchronize(), 1
        y.shape, y.copy_to(other, blocking=False), tw.asarray([1, 2])
    assert counts(p.waits) == expected


def test_a_wait_inside_a_library_is_put_on_the_line_that_called_it(session):
    x = tw.arange(4.0)
    with tw.profile() as p:
        _, line = np.testing.assert_array_equal(x, [0, 1, 2, 3]), here()
    assert list(p.waits) == [line]


def test_a_wait_lasts_the_round_trip(server):
    with Relay(server.port, delay=0.02) as relay, tw.connect(relay.url), tw.profile() as p:
        for _ in range(2):
            tw.ones(1).item()
    ((calls, seconds),) = p.waits.values()
    assert calls == 2 and 0.08 <= seconds <= p.seconds


def test_a_wait_that_is_not_counted_as_a_round_trip_is_listed_too(session):
    x = tw.ones(3)
    with tw.profile() as p:
        _, asked = session.stats(), here()
        _, published = tw.publish("profiled", x), here()  # it waits for the queued work, and then for the change
    tw.unpublish("profiled")
    assert counts(p.waits) == {asked: 1, published: 2}


def test_it_names_the_lines_that_promoted_float32(session):
    x, expected = tw.ones(3, "float32"), {}
    x + tw.ones(3)
    with tw.profile() as p:
        for _ in range(2):
            _, expected[here()] = x + tw.ones(3), 2
        _, expected[here()] = x * np.float64(2), 1
        _, expected[here()] = x @ np.eye(3), 1
        _, expected[here()] = x / tw.arange(1, 4), 1
        _, expected[here()] = tw.concat([x, tw.ones(1)]), 1
        x * 2.5, x.astype("float64"), tw.sum(x, dtype="float64"), tw.ones(3) + 1, x > tw.ones(3)
        tw.ones(3)[:] = x
    assert p.promotions == expected


def test_a_traced_function_is_timed(session):
    f, x = tw.jit(lambda x: tw.tanh(x @ x) * 2 + 1), tw.eye(8)
    with tw.profile() as p:
        f(x), f(x)
    assert [total.calls for name, total in p.ops.items() if "matmul" in name] == [2]
    assert any("tanh" in name for name in p.ops) and not p.waits


def test_the_table(session):
    x = tw.ones(4, "float32")
    with tw.profile() as p:
        for _ in range(3):
            (x + np.ones(4)).numpy()
    summary, ops, waits, promotions = (part.splitlines() for part in str(p).split("\n\n"))
    assert summary[0].endswith("96 B up, 96 B down")
    assert ops[1].split()[::3] == ["3", "add"]
    for rows in waits, promotions:
        assert rows[1].split()[0] == "3" and "test_profile.py:" in rows[1]
        assert rows[1].endswith("  (x + np.ones(4)).numpy()")


def test_the_trace(session, place, other, tmp_path):
    with tw.profile() as p:
        x = tw.ones(4) + 1
        tw.exp(tw.ones(4, device=other))
        thread = threading.Thread(target=x.numpy, name='a "reader"')
        thread.start()
        thread.join()
        x.numpy()
    p.export(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {
        event["args"]["name"]: [e for e in events if e["ph"] == "X" and e["tid"] == event["tid"]]
        for event in events
        if event["name"] == "thread_name"
    }
    assert list(tracks) == ['a "reader"', "MainThread", place, other]
    assert (tracks[place][-1]["name"], tracks[other][-1]["name"]) == ("add", "exp")
    (wait,) = tracks["MainThread"]
    assert wait["dur"] == pytest.approx(p.waits[wait["name"]].seconds * 1e6)
    for slices in tracks.values():
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] < b["ts"] for a, b in itertools.pairwise(slices))


def test_an_error_ends_the_profile_and_a_failed_op_is_not_swallowed(session):
    with pytest.raises(ValueError, match="already"), tw.profile() as interrupted:
        tw.ones(1).item()
        with tw.profile():
            pass
    assert len(interrupted.waits) == 1 and interrupted.seconds > 0
    with tw.profile() as p:
        tw.ones(2)[tw.asarray([7])]
    assert "none" in str(p)
    with pytest.raises(IndexError):
        tw.synchronize()


@pytest.mark.parametrize(("shape", "elements"), [((1000_000,), 7), ((1000, 1000), 49), ((2, 500, 1000), 98)])
def test_a_repr_downloads_only_the_edges(session, shape, elements):
    x = tw.reshape(tw.arange(1000_000), shape)
    with tw.profile() as p:
        text = repr(x)
    assert np.array2string(np.arange(1000_000).reshape(shape), separator=", ", prefix="Tensor(") in text
    assert (p.bytes_down, sum(counts(p.waits).values())) == (8 * elements, 1)


@pytest.mark.parametrize("options", [{"edgeitems": 0}, {"edgeitems": 1}, {"edgeitems": 30}, {"threshold": 5}])
def test_a_repr_follows_numpys_print_options(session, options):
    for array in np.arange(10), np.arange(2000).reshape(40, 50):
        with np.printoptions(**options):
            assert np.array2string(array, separator=", ", prefix="Tensor(") in repr(tw.asarray(array))
