"""TensorArray, SelectedRows, and sparse gradients."""

import httpx
import numpy as np
import pytest

import tensorwire as tw
from servers import serve

GRID = np.arange(12).reshape(3, 4)


def table(shape):
    weight = tw.ones(shape)
    weight.stop_gradient = False
    return weight


def test_assign_ragged_tensor_array(any_session, other):
    items = [np.arange((n + 1) * (n + 2), dtype="float32").reshape(n + 1, n + 2) for n in range(5)]
    array, output = tw.TensorArray(), tw.TensorArray([[1]])
    for item in items:
        array.append(tw.asarray(item))
    copy, moved = tw.assign(array), array.copy_to(other, False)
    assert tw.assign(array, output) is output
    array[0] = tw.zeros(1, dtype="float32")
    array[1] += 1
    for result in copy, moved, output:
        assert isinstance(result, tw.TensorArray)
        assert [item.tolist() for item in result.numpy()] == [item.tolist() for item in items]
    assert {item.place for item in moved} == {other}


def test_a_tensor_array_grows_only_at_its_end(session):
    array = tw.TensorArray([[1]])
    array[1] = [2, 3]
    assert (len(array), array[-1].tolist()) == (2, [2, 3])
    with pytest.raises(IndexError):
        array[3] = [4]


def test_assign_selected_rows(any_session, other):
    source = tw.SelectedRows(rows=[0, 4, 7], value=tw.asarray(GRID, dtype="int32"), height=10)
    copy = tw.assign(source)
    source.value += 1
    assert (copy.rows.tolist(), copy.height, copy.value.tolist()) == ([0, 4, 7], 10, GRID.tolist())
    dense = np.zeros((10, 4), "int32")
    dense[[0, 4, 7]] = GRID
    moved = copy.copy_to(other).to_dense()
    assert (moved.place, moved.dtype, moved.tolist()) == (other, tw.int32, dense.tolist())
    with pytest.raises(TypeError, match="SelectedRows"):
        tw.assign(copy, tw.zeros((10, 4)))


def test_repeated_rows_add(any_session):
    sparse = tw.SelectedRows([2, 0, 2], [[1.0], [2.0], [4.0]], 3)
    merged = sparse.merge()
    assert (merged.rows.tolist(), merged.value.tolist(), merged.height) == ([0, 2], [[2], [5]], 3)
    assert sparse.numpy().tolist() == [[2], [0], [5]]
    assert (np.float64(2) * sparse - sparse / 2).numpy().tolist() == [[3], [0], [7.5]]
    assert (tw.ones((3, 1)) - sparse).tolist() == [[-1], [1], [-4]]
    assert tw.SelectedRows([], tw.zeros((0, 1)), 2).merge().numpy().tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("rows", "height", "error"),
    [([0, 3], 3, IndexError), ([-1, 0], 3, IndexError), ([0], 3, ValueError), ([0.5, 1], 3, TypeError)],
)
def test_malformed_selected_rows(session, rows, height, error):
    with pytest.raises(error):
        tw.SelectedRows(rows, tw.ones((2, 2)), height)


@pytest.mark.parametrize("row", [3, -1])
@pytest.mark.parametrize("use", [tw.SelectedRows.to_dense, lambda sparse: sparse.add_into(tw.zeros((3, 1)))])
def test_rows_in_a_tensor_are_checked_when_they_are_used(session, row, use):
    with pytest.raises(IndexError):
        use(tw.SelectedRows(tw.asarray([row]), [[1.0]], 3)).numpy()


def test_gradients_pass_through_structured_values(any_session, other):
    x = table((2, 1))
    (item,) = tw.assign(tw.TensorArray([x * 2])).copy_to(other)
    tw.sum(tw.SelectedRows([1, 1], item, 3).merge().to_dense() ** 2).backward()
    assert x.grad.tolist() == [[16], [16]]


def test_sparse_embedding_gradient_is_selected_rows(any_session):
    weight = table((6, 2))
    tw.sum(tw.nn.embedding(tw.asarray([4, 1, 4]), weight, sparse=True)).backward()
    merged = weight.grad.merge()
    assert (merged.rows.tolist(), merged.value.tolist(), merged.height) == ([1, 4], [[1, 1], [2, 2]], 6)


def test_sparse_gradients_accumulate_by_concatenation_without_waiting(any_session):
    weight = table((4, 1))
    for ids in [[3, 1]], [3]:
        (tw.nn.embedding(ids, weight, sparse=True) * 2).backward()
    assert any_session.stats().round_trips == 0
    assert (weight.grad.rows.tolist(), weight.grad.value.tolist()) == ([3, 1, 3], [[2]] * 3)
    tw.sum(weight).backward()
    assert isinstance(weight.grad, tw.Tensor) and weight.grad.tolist() == [[1], [3], [1], [5]]


def test_a_sparse_gradient_goes_on_densely_through_other_ops(any_session):
    weight = table((3, 1))
    tw.nn.embedding([2, 2], weight * 5, sparse=True).backward()
    assert weight.grad.tolist() == [[0], [0], [10]]


@pytest.fixture(scope="module")
def small_server(place):
    with serve("--memory-limit", "12MiB", places=str(place)) as running:
        yield running


@pytest.mark.parametrize("how", ["plain", "hook", "tensor rate", "optimiser", "jit", "float16"])
def test_a_sparse_update_needs_no_second_table(small_server, how):
    with tw.connect(small_server.url):
        weight = tw.ones((1 << 19, 8), dtype=how) if how == "float16" else tw.ones((1 << 17, 8))  # 8 MiB
        weight.stop_gradient = False
        with pytest.raises(tw.OutOfMemoryError):
            (weight.detach() + 1)[0].numpy()
        rate = tw.asarray(0.25) if how == "tensor rate" else 0.25
        if how == "hook":
            weight.register_hook(lambda grad: grad * 1)

        def step(weight):
            tw.sum(tw.nn.embedding([5, 9, 5], weight, sparse=True)).backward()
            if how == "optimiser":
                tw.optim.SGD([weight], lr=rate).step()
            else:
                with tw.no_grad():
                    weight -= rate * weight.grad
            weight.clear_grad()

        step = tw.jit(step) if how == "jit" else step
        for _ in range(2):
            step(weight)
        assert weight.detach()[4:10, 0].tolist() == [1, 0, 1, 1, 1, 0.5]


def test_an_update_in_place_spares_an_earlier_copy(any_session):
    weight = tw.ones((3, 1))
    before, row = weight.detach(), weight[1]
    weight -= tw.SelectedRows([1], [[1.0]], 3)
    assert (before.tolist(), row.tolist()) == ([[1]] * 3, [0])


def test_structured_values_over_rest(server):
    item = {"dtype": "int32", "shape": [2, 1], "data": [[1], [2]]}
    values = [
        {"items": [item, {"dtype": "int32", "shape": [1], "data": [3]}]},
        {"rows": {"dtype": "int64", "shape": [2], "data": [4, 4]}, "value": item, "height": 5},
    ]
    for op, attrs in ("assign", {}), ("copy_to", {"place": "cpu:1"}):
        replies = [httpx.post(f"{server.url}/v1/ops/{op}", json={"inputs": [v], "attrs": attrs}) for v in values]
        (array,), (sparse,) = (reply.raise_for_status().json()["outputs"] for reply in replies)
        assert [np.ravel(part["data"]).tolist() for part in array["items"]] == [[1, 2], [3]]
        assert (sparse["rows"]["data"], sparse["value"]["shape"], sparse["height"]) == ([4, 4], [2, 1], 5)
    assert sparse["value"]["place"] == array["items"][0]["place"] == "cpu:1"
