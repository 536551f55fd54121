"""Waits, errors, memory, random state and storage."""

import copy
import io
import pickle
import sys
import threading

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorwire as tw
from pytorch.beside import DEVICE, agree, same
from servers import serve
from tensorwire.torch import as_torch

MIB = 1 << 20


def test_factories_and_printing():
    assert repr(torch.tensor([[1.5, 2]], device=DEVICE)) == "tensor([[1.5000, 2.0000]], device='tensorwire:0')"
    with torch.device(DEVICE):
        made = torch.arange(1, 2, 0.25), torch.full((2,), 3), torch.eye(2, 3), torch.linspace(0, 1, 3), torch.zeros(0)
    same(
        made, (torch.arange(1, 2, 0.25), torch.full((2,), 3), torch.eye(2, 3), torch.linspace(0, 1, 3), torch.zeros(0))
    )
    assert made[0].to("cpu", non_blocking=True).tolist() == [1, 1.25, 1.5, 1.75] and made[1][0].item() == 3


def test_each_index_is_a_place(session):
    x = torch.ones(3, device=f"{DEVICE}:1", requires_grad=True)
    (x[1:].to(DEVICE) * 2).sum().backward()
    assert x.grad.device == x.device and x.grad.tolist() == [0, 2, 2] and tw.asarray(x).place == session.places[1]
    assert torch.accelerator.device_count() == len(session.places)
    with pytest.raises(RuntimeError, match="different places"):
        x + x.to(DEVICE)
    with pytest.raises(RuntimeError, match="there is no tensorwire:9"):
        x.to(f"{DEVICE}:9")


def test_a_training_step_with_a_large_batch_never_waits(session, monkeypatch):
    model, batch = nn.Sequential(nn.Linear(512, 8), nn.Dropout(), nn.BatchNorm1d(8)).to(DEVICE), torch.randn(1024, 512)
    optimiser = torch.optim.AdamW(model.parameters())
    with monkeypatch.context() as patch:
        patch.delattr(type(session), "ask")
        sent = batch.to(DEVICE)
        expected, labels = batch.clone(), batch.zero_()[:, 0].long().to(DEVICE)
        nn.functional.cross_entropy(model(sent), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
    same(sent, expected)


def test_a_deferred_error_names_the_users_line_and_a_failed_write_keeps_the_old_value():
    table, total = nn.Embedding(3, 2).to(DEVICE), torch.ones(2, device=DEVICE)
    total += table(torch.tensor(7, device=DEVICE)).detach()
    line = sys._getframe().f_lineno - 1
    with pytest.raises(IndexError, match=rf"7 is out of range.*test_device.py:{line}\)"):
        torch.accelerator.synchronize()
    assert total.tolist() == [1, 1]
    with pytest.raises(IndexError):
        total.gather(0, torch.tensor([-1], device=DEVICE)).cpu()
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.inv(total.expand(2, 2)).cpu()


def test_memory_is_freed_counted_and_run_out_of(place):
    with serve("--memory-limit", "64MiB", places=str(place)) as server, tw.connect(server.url):
        cache = torch.zeros(40, MIB // 4, device=DEVICE)
        cache[3, 5:] = 1  # there is no room for a copy
        cache.index_copy_(0, torch.tensor([1], device=DEVICE), cache[3:4].clone())
        cache.mul_(2)
        part = cache[1, :8].clone()
        assert torch.accelerator.memory_allocated() == 40 * MIB + 32
        with pytest.raises(torch.OutOfMemoryError) as caught:
            (cache + 1)[0, 0].item()
        assert isinstance(caught.value, tw.OutOfMemoryError)
        del cache, caught
        assert torch.accelerator.memory_allocated() == 32 and torch.accelerator.max_memory_allocated() >= 40 * MIB
        torch.accelerator.reset_peak_memory_stats()
        assert torch.accelerator.max_memory_allocated() == 32 and part.tolist() == [0] * 5 + [2] * 3
        assert torch.accelerator.get_memory_info() == (64 * MIB - 32, 64 * MIB)


def test_an_op_that_we_lack_raises_or_if_asked_runs_here_with_one_warning(monkeypatch):
    x = torch.randn(3, 3)
    with pytest.raises(NotImplementedError, match="aten::geqrf"):
        torch.geqrf(x.to(DEVICE))
    monkeypatch.setenv("TENSORWIRE_TORCH_FALLBACK", "1")
    with pytest.warns(RuntimeWarning, match="aten::geqrf") as caught:
        agree(lambda x: [tuple(torch.geqrf(x)), tuple(torch.geqrf(x * 2))], x)
    assert len(caught) == 1


def test_seeds_and_states_repeat_the_draws():
    def draws():
        return [torch.randn(5, device=DEVICE), torch.randperm(9, device=DEVICE), torch.randint(99, (5,), device=DEVICE)]

    torch.manual_seed(3)
    first, state, second = draws(), torch.tensorwire.get_rng_state(), draws()
    torch.manual_seed(3)
    same(draws(), first)
    torch.tensorwire.set_rng_state(state)
    same(draws(), second)
    assert not any(map(torch.equal, first, second))
    same(*(torch.rand(3, device=DEVICE, generator=torch.Generator().manual_seed(1)) for _ in range(2)))


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: x.uniform_(1, 3), 2, 3**-0.5),
        (lambda x: x.normal_(1, 2), 1, 2),
        (lambda x: x.bernoulli_(0.2), 0.2, 0.4),
        (lambda x: x.exponential_(2), 0.5, 0.5),
        (lambda x: x.geometric_(0.5), 2, 2**0.5),
        (lambda x: x.random_(2, 4), 2.5, 0.5),
        (lambda x: nn.functional.dropout(x.fill_(1), 0.2), 1, 0.5),
        (lambda x: x.new_tensor([4, 0, 1]).multinomial(len(x), replacement=True), 0.4, 0.8),
        (lambda x: x.new_tensor([4, 0, 1]).expand(len(x), 3).multinomial(1), 0.4, 0.8),
    ],
)
def test_distributions(draw, mean, deviation):
    found = draw(torch.empty(40_000, device=DEVICE)).double()
    assert (found.mean().item(), found.std().item()) == pytest.approx((mean, deviation), rel=0.04)


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)).to(DEVICE, torch.bfloat16)
    model[2].weight = model[0].weight
    return model


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("location", [None, "cpu", DEVICE, torch.device(DEVICE, 1)])
def test_saving_and_loading_keep_values_ties_and_views(location):
    state = tied().state_dict()
    state["row"] = state["0.weight"][1]
    loaded = torch.load(saved(state), map_location=location)
    same(loaded, state)
    assert loaded["row"].device == torch.empty(0, device=location or DEVICE).device
    loaded["row"].zero_()
    assert not loaded["2.weight"][1].any() and loaded["2.weight"][0].any()
    same(torch.load(saved(torch.arange(3)), map_location=DEVICE), torch.arange(3))


def test_copies_of_a_model_are_its_own(tmp_path):
    model = tied()
    before = {name: x.cpu() for name, x in model.state_dict().items()}
    safetensors.torch.save_model(model, tmp_path / "model")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), tied(), tied()]
    copies[2].load_state_dict(before)
    safetensors.torch.load_model(copies[3], tmp_path / "model")
    for parameter in model.parameters():
        parameter.data.zero_()
    for each in copies:
        same(dict(each.state_dict()), before)
        assert each[2].weight is each[0].weight


def test_tensors_cross_and_a_model_is_published_with_no_transfer(server):
    model = tied()
    before = {name: x.cpu() for name, x in model.state_dict().items()}
    with tw.profile() as profile:
        tw.publish("model", model.state_dict())
        doubled = as_torch(tw.asarray(model[0].weight) * 2)
    with tw.connect(server.url), tw.profile() as later:
        with torch.device("meta"):
            fresh = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
        fresh.load_state_dict(as_torch(tw.lookup("model")), assign=True)
        moved = later.bytes_up + later.bytes_down
        assert fresh[0].weight.data_ptr() == fresh[2].weight.data_ptr()
        same(dict(fresh.state_dict()), before)
        tw.unpublish("model")
    assert profile.bytes_up == profile.bytes_down == moved == 0
    same(doubled, before["0.weight"] * 2)


@pytest.mark.filterwarnings("ignore:This process")
def test_a_data_loader_with_forked_workers_and_pinning():
    total = torch.zeros(3, device=DEVICE)
    data = torch.utils.data.TensorDataset(torch.arange(24.0).reshape(8, 3))
    for (batch,) in torch.utils.data.DataLoader(
        data, 2, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    ):
        total += batch.to(DEVICE, non_blocking=True).sum(0)
    assert total.tolist() == [84, 92, 100]


def test_a_lazy_module_moves_before_it_has_sizes():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).to(DEVICE).double()
    assert model(torch.randn(4, 2).double().to(DEVICE)).shape == (4, 3) and model[0].weight.device.type == DEVICE


def test_what_needs_a_storages_own_memory_raises():
    storage = torch.ones(2, device=DEVICE).untyped_storage()
    for use in storage.new, lambda: storage.byteswap(torch.float32), lambda: torch.UntypedStorage(8, device=DEVICE):
        with pytest.raises(NotImplementedError, match="storage"):
            use()
    assert torch.UntypedStorage(8, device="cpu").new().nbytes() == 0


def test_a_power_of_a_half_is_a_root():
    agree(lambda x: (x**0.5, x**-0.5), torch.tensor([-torch.inf, -0.0, 0, 4, torch.inf]))


def test_products_are_handed_over_in_batches_that_grow_after_a_wait(session, monkeypatch):
    x, sizes, flush = torch.eye(2, device=DEVICE), [], session.channel.flush

    def counting(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            sizes.append(len(session.queue))
        return flush(*args, **kwargs)

    monkeypatch.setattr(session.channel, "flush", counting)
    for _ in range(2):
        torch.accelerator.synchronize()
        sizes.clear()
        for _ in range(500):
            x = x @ x
        assert sizes[0] < 8 and len(sizes) < 20
    assert x.tolist() == [[1, 0], [0, 1]]


def test_the_edges_of_floor_division_and_lgamma():
    agree(lambda x: x // 0.1, torch.ones(1, dtype=torch.float16))
    x = torch.tensor([-torch.inf, -2.5, -0.0, 0, 1, 7, torch.inf, torch.nan])
    agree(
        lambda x: (x[:, None] // x, x.div(-2, rounding_mode="floor"), 3 // x, x.clone().floor_divide_(x), x.lgamma()), x
    )
