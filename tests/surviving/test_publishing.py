"""Named tensors that outlive their sessions."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from relay import DOWN
from servers import serve
from surviving.harness import client, until, used

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_names_left(server):
    yield
    with tw.connect(server.url):
        for name in tw.published():
            tw.unpublish(name)


def test_a_new_process_finds_the_weights_without_moving_them(server, relay, transport):
    script = "tw.publish('weights', {'w': tw.arange(1 << 20), 'step': 3}); print('done'); input()"
    with client(script, server.url, transport) as process:
        assert process.stdout.readline() == "done\n"
    with tw.connect(relay.url, transport=transport):
        assert tw.published() == ["weights"]
        found = tw.lookup("weights")
        assert (found["w"][-1].item(), found["step"]) == (MIB - 1, 3)
    assert sum(relay.carried.values()) < MIB // 10


def test_containers_places_and_layouts_come_back(session, other):
    image = tw.asarray(np.ones((1, 2, 2, 3), "float32"), device=other, layout=tw.Layout.NHWC)
    tw.publish("modèle/v 1", {"layers": [(image, None), {1: np.arange(3), "rate": 0.5}], "none": [], "name": "net"})
    found = tw.lookup("modèle/v 1")
    (again, nothing), inner = found.pop("layers")
    assert (again.place, again.layout, again.dtype, again.shape) == (other, image.layout, image.dtype, image.shape)
    assert (nothing, inner[1].tolist(), inner["rate"], found) == (None, [0, 1, 2], 0.5, {"none": [], "name": "net"})


@pytest.mark.parametrize("size", [3, MIB])
def test_writes_on_either_side_do_not_change_what_is_published(session, size):
    x = tw.zeros(size)
    tw.publish("x", x)
    x += 1
    found = tw.lookup("x")
    found[0] = 5
    found += 2
    assert (x[0].item(), found[0].item(), tw.lookup("x").sum().item()) == (1, 7, 0)


def test_unpublishing_leaves_what_was_looked_up(session):
    for name in "b", "a":
        tw.publish(name, tw.ones(2))
    found = tw.lookup("a")
    assert tw.published() == ["a", "b"]
    tw.unpublish("a")
    assert (tw.published(), found.tolist(), session.stats().tensors) == (["b"], [1, 1], 1)
    for call in tw.lookup, tw.unpublish:
        with pytest.raises(KeyError, match="nothing is published as 'a'"):
            call("a")


def test_a_replacement_is_atomic(server):
    stop = threading.Event()
    with tw.connect(server.url), ThreadPoolExecutor(1) as pool:
        x = tw.zeros(())
        tw.publish("pair", [x, x + 0])

        def replace():
            while not stop.is_set():
                tw.publish("pair", [tw.increment(x), x + 0])

        with tw.connect(server.url):
            writer, seen = pool.submit(replace), set()
            try:
                while len(seen) < 50 and not writer.done():
                    first, second = (y.item() for y in tw.lookup("pair"))
                    assert first == second
                    seen.add(first)
            finally:
                stop.set()
            writer.result()


def test_a_publish_whose_reply_is_lost_happens_once(relay, relayed):
    for call in lambda: tw.publish("x", tw.ones(2)), lambda: tw.lookup("x"), lambda: tw.unpublish("x"):
        relay.cut_after(0, direction=DOWN)
        call()
    assert (tw.published(), relay.cuts) == ([], 3)


def test_a_call_that_raises_changes_nothing(session):
    w = tw.ones(1)
    tw.publish("w", w)
    bad = w[tw.asarray([7])]
    for _ in range(2):
        with pytest.raises(IndexError):
            tw.publish("w", [w, bad])
    for call in lambda: tw.publish("w", w * 2), lambda: tw.unpublish("w"):
        w[tw.asarray([7])]
        with pytest.raises(IndexError):
            call()
        assert tw.lookup("w").tolist() == [1]


@pytest.mark.parametrize("value", [object(), {(1, 2): 3}, {"n": 1 << 70}, ["\udc80"]], ids=range(4))
def test_what_cannot_be_stored_is_refused(session, value):
    with pytest.raises(tw.TensorwireError, match="stored"):
        tw.publish("x", value)
    assert tw.published() == []


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 257, 3, None], ids=range(5))
def test_a_bad_name_is_refused(session, name):
    for call in lambda name: tw.publish(name, tw.ones(1)), tw.lookup, tw.unpublish:
        with pytest.raises(ValueError, match="a published name must be"):
            call(name)


def test_published_tensors_count_against_memory_once(place):
    with serve("--memory-limit", "12MiB", places=str(place)) as small:
        with tw.connect(small.url):
            x = tw.ones(MIB)
            tw.publish("first", x)
            tw.publish("second", x[:1])
        with tw.connect(small.url):
            for name in "first", "second":
                with pytest.raises(tw.OutOfMemoryError, match=r"published tensors hold 8\.0 MiB"):
                    tw.ones(MIB).numpy()
                tw.unpublish(name)
            assert tw.ones(MIB).sum().item() == MIB
        until(lambda: used(small) == 0)
