"""A write carries the release of the value that it replaces, exactly when nothing else holds that value."""

import threading

import pytest

import tensorwire as tw
from servers import serve
from tensorwire.connection import channel
from tensorwire_shared import wire


def program_write(x):
    with tw.static.program_guard(tw.static.Program()) as program:
        x[0] = 1
    tw.static.Executor().run(program)


WRITES = {
    "an element": lambda x: x.__setitem__(3, 1.0),
    "an operator": lambda x: x.__iadd__(1),
    "itself as the operand": lambda x: x.__imul__(x),
    "through a view": lambda x: x[2:].__iadd__(1),
    "with a cast": lambda x: x.__iadd__(tw.ones(8)),
    "assign": lambda x: tw.assign(x + 1, x),
    "jit": tw.jit(lambda x: x.__setitem__(3, 1.0)),
    "a program": program_write,
}


class Queue(list):
    """Notes what is added in one piece."""

    def __init__(self, real):
        self.real, self.pieces = real, []

    def append(self, item):
        self.real.append(item)

    def __iadd__(self, items):
        self.pieces.append(list(items))
        self.real += self.pieces[-1]
        return self


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_the_write_and_its_release_are_one_piece(session, write, is_held):
    x = tw.zeros(8, "float32")
    old, snapshot = x._value.id, x.detach() if is_held else None
    session.queue = queue = Queue(session.queue)
    WRITES[write](x)
    session.queue = queue.real
    ((instruction, *releases),) = queue.pieces
    assert (instruction[:2], releases) == (("write", (old,)), [] if is_held else [old])
    assert snapshot is None or snapshot.tolist() == [0] * 8
    assert x.numpy().shape == (8,)


@pytest.mark.parametrize("write", WRITES)
def test_the_fast_path_agrees_with_the_general_one(session, write, monkeypatch):
    def outcome():
        x = tw.arange(8, dtype="float32")
        view = x[::2]
        session.queue = queue = Queue(session.queue)
        WRITES[write](x)
        session.queue = queue.real
        (((_, _, call, *operands), _),) = queue.pieces
        return call, len(operands), x.tolist(), view.tolist()

    fast = outcome()
    monkeypatch.setattr("tensorwire.tensor.writes._replace_quickly", lambda *arguments: False)
    assert outcome() == fast


def test_a_value_on_the_tape_is_kept(session):
    w, x = tw.ones(2), tw.full(2, 3.0)
    w.stop_gradient = False
    x *= w
    x.sum().backward()
    assert w.grad.tolist() == [3, 3]


@pytest.mark.parametrize("write", ["an element", "through a view", "jit"])
def test_no_copy_is_made_beside_another_thread(write):
    writes = {**WRITES, "through a view": lambda x: x[2:6].__iadd__(1)}
    with serve("--memory-limit", "12MiB") as server, tw.connect(server.url):
        x, y, done = tw.zeros(1 << 20), tw.ones(4), threading.Event()

        def other():
            while not done.is_set():
                (y + 1).tolist()

        thread = threading.Thread(target=other)
        thread.start()
        try:
            for _ in range(3000):
                writes[write](x)
        finally:
            done.set()
            thread.join()
        assert x[3].item() == (3000 if write == "through a view" else 1)


def test_a_batch_never_ends_between_a_write_and_its_release(session, monkeypatch):
    monkeypatch.setattr(channel, "_MAX_INSTRUCTIONS", 7)
    headers, frame = [], wire.frame
    monkeypatch.setattr(wire, "frame", lambda header: headers.append(wire.unpack(header)) or frame(header))
    x = tw.zeros(4)
    for _ in range(100):
        x += 1
    assert x.tolist() == [100] * 4
    assert len(headers) > 20
    assert not any(
        type(instructions[-1]) is tuple and instructions[-1][0] == "write" for _, _, instructions, _ in headers
    )


def test_views_taken_by_other_threads_miss_no_write(session):
    x, views, done = tw.zeros(2), [], threading.Event()

    def other():
        while not done.is_set():
            views.append(x[:1])
            views[len(views) // 2] + 1
            del views[:-50]

    thread = threading.Thread(target=other)
    thread.start()
    for _ in range(3000):
        x += 1
    done.set()
    thread.join()
    assert {view.item() for view in views} == {3000}
