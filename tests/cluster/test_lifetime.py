"""What the cluster holds, and what happens when its ops fail or its processes stop."""

import subprocess
import time

import httpx
import numpy as np
import psutil
import pytest
from dask_processes import CHUNK, dask_cluster, eventually

import tensorwire as tw
from servers import COMMAND, clean_environment, serve
from surviving.harness import interrupted
from tensorwire_server.backends.cluster.link import Link
from tensorwire_shared.errors import UnavailableError

DATA = np.arange(4.0 * CHUNK)


def test_the_workers_hold_a_tensor_until_it_is_dropped(cluster):
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)
    uploaded = tw.asarray(DATA)
    computed = tw.exp(-uploaded)[::2]
    tw.synchronize()
    assert min(cluster.ask("[w.nbytes for w in s.workers.values()]")) >= DATA.nbytes // 2
    del uploaded, computed
    eventually(lambda: cluster.ask("len(s.tasks), sum(w.nbytes for w in s.workers.values())") == (0, 0))


def test_graphs_stay_bounded_in_a_long_loop(cluster):
    x, most = tw.asarray(DATA[: 2 * CHUNK]), 0
    for step in range(150):
        x += 1
        tw.synchronize()
        most = max(most, cluster.ask("len(s.tasks)")) if step % 10 == 9 else most
    assert most < 2 * 70
    np.testing.assert_array_equal(x.numpy(), DATA[: 2 * CHUNK] + 150)
    del x
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)


def test_graphs_stay_bounded_in_a_loop_that_writes_into_new_tensors(cluster):
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)
    x, sizes = tw.asarray(DATA[: 2 * CHUNK]), []
    for _ in range(40):
        x = tw.pad(x[1:], [(0, 1)])
        tw.synchronize()
        sizes.append(cluster.ask("len(s.tasks)"))
    assert min(sizes[20:]) < max(sizes[:20])  # a graph may be cut at any one step
    np.testing.assert_array_equal(x.numpy(), np.pad(DATA[40 : 2 * CHUNK], (0, 40)))


def test_a_failure_is_deferred_names_its_line_and_keeps_the_old_value(cluster):
    x, powers = tw.arange(4 * CHUNK), tw.arange(4 * CHUNK) % 3 - 1
    x **= powers
    independent = x[:3] + 1
    with pytest.raises(ValueError, match=r"pow: integers cannot be raised .*test_lifetime\.py"):
        tw.synchronize()
    assert independent.tolist() == [1, 2, 3]
    np.testing.assert_array_equal(x.numpy(), DATA)
    del x, powers, independent
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)


def test_memory_is_checked_before_the_workers_see_anything(cluster):
    info = httpx.get(f"{cluster.server.url}/v1/info").json()
    assert {entry["place"]: entry["memory_limit"] for entry in info["places"]}["cluster"] == 4 << 30
    with pytest.raises(tw.OutOfMemoryError, match="out of memory on cluster"):
        tw.sum(tw.zeros(10**13)).item()
    assert tw.sum(tw.ones(1000)).item() == 1000


def test_ctrl_c_cancels_an_op_that_waits_for_the_workers(cluster):
    x = tw.asarray(DATA)
    tw.synchronize()
    with cluster.workers_suspended():
        with interrupted(lambda: cluster.ask("any(w.processing for w in s.workers.values())")):
            tw.sum(x * 2).item()
        assert (tw.ones(2, device="cpu") + 1).tolist() == [2, 2]
    assert tw.sum(x).item() == DATA.sum()
    del x
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)


def test_a_cancelled_copy_leaves_no_chunk_behind(cluster):
    here = tw.asarray(DATA, device="cpu")
    tw.synchronize()
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)
    with cluster.workers_suspended():
        with interrupted(lambda: cluster.ask("s.rpc.active + s.rpc._pending_count") >= 2):
            here.copy_to("cluster")
            tw.synchronize()
        assert tw.sum(here).item() == DATA.sum()
    eventually(lambda: cluster.ask("s.rpc.active + s.rpc._pending_count, len(s.tasks)") == (0, 0))


def test_an_abandoned_fetch_harms_no_other(cluster, monkeypatch):
    monkeypatch.setattr(Link, "_watch", lambda self: None)  # it would outlast the test
    link = Link(cluster.address, is_required=True)
    with link.client:
        future = link.finish(link.send(("abandoned", 0), DATA))
        fetches = []
        with cluster.workers_suspended():
            for _ in range(10):  # more than Dask runs at once, so that the last ones share a request
                fetches.append(link.fetch(future))
                time.sleep(0.02)
            fetches.pop().cancel()
        for fetch in [*fetches, link.fetch(future)]:
            np.testing.assert_array_equal(link.finish(fetch), DATA)


def test_a_killed_worker_and_then_a_killed_scheduler():
    with dask_cluster() as cluster, tw.connect(cluster.server.url):
        computed, uploaded, large = tw.arange(4.0 * CHUNK) * 2, tw.asarray(DATA), tw.asarray(np.ones(9000))
        here = tw.asarray(DATA, device="cpu")
        tw.synchronize()
        cluster.workers[0].kill()
        eventually(lambda: cluster.ask("len(s.workers)") == 1)
        np.testing.assert_array_equal(here.copy_to("cluster").numpy(), DATA)  # the server may not have heard yet
        np.testing.assert_array_equal((computed + 1).numpy(), DATA * 2 + 1)
        for read in lambda: tw.sum(uploaded).item(), uploaded.numpy, large.numpy, lambda: large.copy_to("cpu"):
            with pytest.raises(UnavailableError, match="lost a tensor that it cannot compute again"):
                read()
        np.testing.assert_array_equal((here.copy_to("cluster") + computed).numpy(), DATA * 3)

        cluster.scheduler.kill()
        with pytest.raises(UnavailableError, match=r"cannot be reached|lost a tensor"):
            tw.sum(computed).item()
        with pytest.raises(UnavailableError, match=f"{cluster.address} cannot be reached"):
            tw.ones(3).numpy()
        assert tw.sum(here).item() == DATA.sum()
        assert httpx.get(f"{cluster.server.url}/readyz").status_code == 200

        cluster.start_scheduler(port=cluster.address.rpartition(":")[2])
        cluster.start_worker()
        eventually(lambda: "usable again" in cluster.server.log() and cluster.ask("len(s.workers)"), 60)
        assert tw.sum(here.copy_to("cluster")).item() == DATA.sum()
        with pytest.raises(UnavailableError, match="lost a tensor"):
            tw.sum(computed).item()

        for worker in cluster.workers:
            worker.kill()
        with pytest.raises(UnavailableError, match="has no workers"):
            tw.ones(3).numpy()


def test_local_workers_listen_on_loopback_and_end_with_the_server():
    with serve("--dask", "local") as server, tw.connect(server.url) as session:
        assert session.places == ["cpu", "cluster"]
        assert tw.mean(tw.asarray(DATA, device="cluster")).item() == DATA.mean()
        children = psutil.Process(server.process.pid).children(recursive=True)
        sockets = [c for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {c.laddr.ip for c in sockets} == {"127.0.0.1"}

    def alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(alive, children)), 60)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--places", "cluster"], "the place cluster needs --dask"),
        (["--dask", "nonsense://127.0.0.1:1"], "cannot use the Dask scheduler at nonsense://127.0.0.1:1"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_one_clear_line(flags, message):
    run = subprocess.run(
        [*COMMAND, "serve", "--port", "0", *flags], capture_output=True, text=True, env=clean_environment()
    )
    assert run.returncode != 0
    assert message in run.stderr
    assert len(run.stderr.splitlines()) == 1


def test_an_op_reads_uploaded_chunks_under_their_own_keys(cluster):
    eventually(lambda: cluster.ask("len(s.tasks)") == 0)
    uploaded = tw.asarray(DATA)
    centred = uploaded - tw.mean(uploaded)
    tw.synchronize()
    assert cluster.ask("sum(key[0].startswith('tensorwire') and len(key) == 2 for key in s.tasks)") == 4
    np.testing.assert_array_equal(centred.numpy(), DATA - DATA.mean())
