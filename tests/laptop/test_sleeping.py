"""A lease that outlasts a night, and the morning after a server's restart."""

import datetime
import signal
import time

import pytest

import tensorwire as tw
from relay import Relay
from servers import serve
from sharing.members import until
from surviving.harness import status


@pytest.fixture(scope="module")
def short():
    with serve("--lease", 1, "--max-lease", "3600") as running:
        yield running


def test_a_session_outlasts_the_servers_lease_and_its_work_goes_on(short, transport):
    with Relay(short.port) as relay:
        brief = tw.connect(relay.url, transport=transport)
        with tw.connect(relay.url, transport=transport, lease=datetime.timedelta(hours=1)) as session:
            x = tw.zeros((500, 500))
            for _ in range(40):
                x = x @ x + 0
                session.channel.flush()
            x += 1
            session.channel.flush()
            until(lambda: any(row["ops"] for row in status(short)["sessions"]))
            time.sleep(0.1)
            relay.refuse()
            until(lambda: [(row["id"], row["ops"]) for row in status(short)["sessions"]] == [(session.id, 82)])
            relay.resume()
            assert (session.lease, x.sum().item()) == (3600, 250_000)
        brief.end()


def test_leases_that_are_refused(short, monkeypatch):
    with pytest.raises(tw.LimitError, match="3600 s at most, which is the server's --max-lease"):
        tw.connect(short.url, lease=3601)
    for lease in 0, -5, "8h", float("nan"), float("inf"), True:
        with pytest.raises(tw.InvalidArgumentError, match="a lease is a number of seconds"):
            tw.connect(short.url, lease=lease)
    monkeypatch.setenv("TENSORWIRE_SESSION_LEASE", " 60 ")
    with tw.connect(short.url) as session:
        assert session.lease == 60


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_after_a_restart_the_first_new_tensor_works(transport, ending):
    with serve() as first:
        session = tw.connect(first.url, transport=transport, lease=900)
        old = tw.ones(3)
        assert old.sum().item() == 3
        old += 1  # so that a reply is left unread
        first.process.send_signal(ending)
        first.process.wait()
    with serve(port=first.port):
        assert (tw.ones(4) * 2).sum().item() == 8
        with tw.current_session() as fresh:
            assert fresh is not session and fresh.lease == 900
        with pytest.raises(tw.SessionLostError):
            old.numpy()


def test_so_it_does_if_the_laptop_slept_through_the_restart():
    with serve() as first, Relay(first.port) as relay:
        session = tw.connect(relay.url)
        tw.synchronize()
        relay.stall()  # no word of the server's end reaches the client
        with serve() as second:
            relay.target = second.port
            session.channel._beaten -= 8 * 3600
            assert tw.ones(4).sum().item() == 4
            tw.current_session().close()
