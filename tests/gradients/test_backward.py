"""The backward pass, `tw.grad` and `tw.value_and_grad`, on both transports."""

import collections

import numpy as np
import pytest

import tensorwire as tw

pytestmark = pytest.mark.usefixtures("any_session")


def leaf(data, dtype="float64", **options):
    x = tw.asarray(data, dtype=dtype, **options)
    x.stop_gradient = False
    return x


def test_what_needs_a_gradient():
    x, plain = leaf([1, 2]), tw.ones(2)
    assert plain.stop_gradient and (plain * 2).stop_gradient
    assert not (x * plain).stop_gradient and not x.copy().stop_gradient
    assert all(y.stop_gradient for y in (x > 0, tw.argmax(x), tw.zeros_like(x), x.detach(), x.astype("int64")))
    assert x.is_leaf and not (x * 2).is_leaf
    with tw.no_grad():
        assert (x * 2).stop_gradient
        with tw.enable_grad():
            assert not (x * 2).stop_gradient
    assert tw.no_grad()(lambda: x * 2)().stop_gradient
    with pytest.raises(TypeError, match="bool"):
        tw.asarray([True]).stop_gradient = False
    with pytest.raises(tw.GradientError, match="stop_gradient"):
        plain.backward()


def test_gradients_accumulate_until_cleared():
    x = leaf([1, 2])
    assert x.grad is None
    y = x * x
    y.backward(retain_graph=True)
    first = x.grad
    y.backward([10, 100])
    assert (first.tolist(), x.grad.tolist(), y.grad) == ([2, 4], [22, 404], None)
    with pytest.raises(tw.GradientError, match="retain_graph"):
        y.backward()
    x.clear_grad()
    assert x.grad is None
    with pytest.raises(tw.GradientError, match=r"\(2,\)"):
        (x * x).backward(tw.ones(3))


def test_detach_and_stop_gradient_cut_only_later_ops():
    x = leaf(3)
    y = x * x
    before = y * 2
    y.stop_gradient = True
    (before + y * x + x.detach() * x).backward()
    assert x.grad.item() == 12 + 9 + 3


def test_gradients_do_not_alias_each_other():
    x, y, seed = leaf([1, 2]), leaf([3, 4]), tw.ones(2)
    (x + y).backward(seed)
    x.grad[0] = 7
    x.grad *= 2
    assert (x.grad.tolist(), y.grad.tolist(), seed.tolist()) == ([14, 2], [1, 1], [1, 1])


def test_a_gradient_has_no_history_unless_asked():
    x, weight = leaf([1, 2]), leaf([3, 4])
    (x + 1).backward(weight * 2)
    assert x.grad.stop_gradient and x.grad.tolist() == [6, 8]
    assert tw.grad(x + 1, x, weight)[0].stop_gradient
    assert not tw.grad(x + 1, x, weight, create_graph=True)[0].stop_gradient


def test_broadcasting_and_promotion_are_undone():
    x, y = leaf([[1], [2]], "float32"), leaf([1, 2, 3])
    (x * y).backward()
    assert (x.grad.dtype, x.grad.tolist(), y.grad.tolist()) == (tw.float32, [[6], [6]], [3, 3, 3])


def test_an_empty_input_gets_an_empty_gradient():
    x = leaf(np.zeros((0, 3)))
    tw.sum(x * 2).backward()
    assert x.grad.numpy().shape == (0, 3)


def test_hooks_see_the_total_and_may_replace_it():
    x, seen = leaf([1, 2]), []
    y = x * 3
    y.register_hook(lambda g: seen.append(g.tolist()))
    doubling = y.register_hook(lambda g: g * 2)
    x.register_hook(lambda g: g + 1)
    z = tw.sum(y + y)
    z.backward(retain_graph=True)
    assert (seen, x.grad.tolist()) == ([[2, 2]], [13, 13])
    doubling.remove()
    assert tw.grad(z, x, retain_graph=True)[0].tolist() == [7, 7]
    y.register_hook(lambda g: tw.ones(5))
    with pytest.raises(tw.GradientError, match="hook"):
        z.backward()
    with pytest.raises(tw.GradientError, match="stop_gradient"):
        tw.ones(1).register_hook(print)


def test_derivatives_of_any_order():
    x = leaf(2)
    y, found = x**5, []
    for _ in range(5):
        (y,) = tw.grad(y, [x], create_graph=True)
        found.append(y.item())
    assert (found, x.grad) == ([80, 160, 240, 240, 120], None)


def test_grad_of_several_outputs_and_of_intermediates():
    x, unused = leaf([1, 2]), leaf(0)
    y = x * x
    grads = tw.grad([y, 3 * y], [x, y, unused], [[1, 0], None], retain_graph=True, allow_unused=True)
    assert (grads[0].tolist(), grads[1].tolist(), grads[2]) == ([8, 12], [4, 3], None)
    with pytest.raises(tw.GradientError, match=r"input 1.*allow_unused"):
        tw.grad(y, [x, unused], retain_graph=True)
    with pytest.raises(tw.GradientError, match="stop_gradient"):
        tw.grad(y, tw.ones(2))


def test_value_and_grad_over_nested_containers():
    Pair = collections.namedtuple("Pair", "a b")
    params = {"layers": [Pair(tw.asarray([1.0, 2.0]), tw.asarray(3.0))], "unused": (tw.ones(2),)}

    def loss(scale, params):
        (pair,) = params["layers"]
        return scale * tw.sum(pair.a**2) * pair.b, {"twice": pair.b * 2}

    (value, aux), (by_scale, grads) = tw.value_and_grad(loss, argnums=(0, 1), has_aux=True)(2.0, params)
    assert (value.item(), aux["twice"].item(), by_scale.item()) == (30, 6, 15)
    assert (grads["layers"][0].a.tolist(), grads["layers"][0].b.item()) == ([12, 24], 10)
    assert isinstance(grads["unused"], tuple) and grads["unused"][0].tolist() == [0, 0]
    assert value.stop_gradient and aux["twice"].stop_gradient and params["layers"][0].a.stop_gradient


def test_value_and_grad_nests_without_confusing_its_levels():
    def slope(fn):
        return lambda x: tw.value_and_grad(fn)(x)[1]

    assert slope(slope(slope(lambda x: x**4)))(2.0).item() == 48
    assert slope(lambda x: x * slope(lambda y: x + y)(x))(1.0).item() == 1
    assert slope(lambda x: slope(lambda y: x * y * y)(x))(3.0).item() == 12


def test_value_and_grad_refuses_what_it_cannot_mean():
    with pytest.raises(tw.GradientError, match="one element"):
        tw.value_and_grad(lambda x: x)(tw.ones(2))
    with pytest.raises(tw.GradientError, match="argnums"):
        tw.value_and_grad(tw.sum, argnums=1)(tw.ones(2))
    with pytest.raises(tw.GradientError, match="has_aux"):
        tw.value_and_grad(tw.sum, has_aux=True)(tw.ones(2))


@pytest.mark.parametrize("blocking", [True, False])
def test_the_gradient_of_a_copy_goes_back_to_the_source(place, other, blocking):
    x = leaf([1, 2])
    tw.sum(x.copy_to(other, blocking) ** 2).backward()
    with tw.device_guard(other):
        y = tw.sum(x * 3)
    y.backward()
    assert (x.grad.place, x.grad.tolist()) == (place, [5, 7])


def test_gradients_pass_through_assign_and_increment():
    x, step, output = leaf([1, 2]), leaf(0.5), tw.zeros(7)
    tw.assign(tw.assign(x) * 2, output)
    tw.increment(output, step)
    tw.sum(tw.increment(output, 1, inplace=False) ** 2).backward()
    assert (x.grad.tolist(), step.grad.item()) == ([14, 22], 18)


def test_gradients_pass_through_indexing_and_item_assignment():
    x, value = leaf([1, 2, 3, 4]), leaf(5)
    y = x * 1
    tail = y[2:]
    y[0] = value
    tail *= 10
    tw.sum(y[tw.asarray([0, 0, 1, 3])] ** 2).backward()
    assert (x.grad.tolist(), value.grad.item()) == ([0, 4, 0, 800], 20)


def test_a_later_write_does_not_change_what_was_saved():
    x, scale = leaf([1, 2]), tw.asarray([3.0, 4.0])
    y = x * x * scale
    scale += 100
    with pytest.raises(tw.GradientError, match="no_grad"):
        x += 1
    with tw.no_grad():
        x += 100
    y.backward()
    assert x.is_leaf and (x.tolist(), x.grad.tolist()) == ([101, 102], [6, 16])


def test_an_integer_has_a_gradient_where_it_is_exact():
    x = leaf([2**40, 3], "int64")
    tw.sum(tw.increment(x, inplace=False) * (2**20 + 1) - x).backward()
    assert (x.grad.dtype, x.grad.tolist()) == (tw.int64, [2**20] * 2)
    with pytest.raises(tw.GradientError, match="whole number"):
        (x / 2).backward()


def test_the_complex_convention():
    z = leaf(3 + 4j, "complex128")
    (tw.real(z) * 2 + tw.imag(z) * 5 + tw.abs(z) ** 2).backward()
    assert z.grad.item() == pytest.approx(8 + 13j)


@pytest.mark.parametrize(
    ("fn", "at", "expected"),
    [
        (tw.max, [1, 3, 3], [0, 0.5, 0.5]),
        (tw.min, [1, 1, 3], [0.5, 0.5, 0]),
        (lambda x: tw.maximum(x, 1.0), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: tw.minimum(x, 1.0), [0, 1, 2], [1, 0.5, 0]),
        (tw.abs, [-1, 0, 1], [-1, 0, 1]),
        (tw.nn.relu, [-1, 0, 1], [0, 0, 1]),
        (tw.linalg.vector_norm, [0, 0], [0, 0]),
        (lambda x: tw.clip(x, 0.0, 1.0), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (tw.sqrt, [0, 4], [np.inf, 0.25]),
        (tw.floor, [0, 0.5], [0, 0]),
        (lambda x: tw.nn.max_pool2d(tw.reshape(x, (1, 1, 2, 2)), 2), [0, 1, 1, 1], [0, 1, 0, 0]),
    ],
)
def test_ties_and_kinks(fn, at, expected):
    x = leaf(at)
    fn(x).backward()
    assert x.grad.tolist() == expected


def test_backward_never_waits_and_frees_what_was_saved(any_session):
    y = x = leaf(np.linspace(0, 1, 8))
    for _ in range(20):
        y = tw.sin(y)
    before = any_session.stats()
    y.backward()
    after = any_session.stats()
    assert (before.tensors, after.tensors, after.round_trips) == (21, 3, before.round_trips)
    assert x.grad.tolist()[0] == 1


def test_saved_tensors_are_freed_during_the_pass(any_session):
    y, held = leaf([1.0]), []
    for _ in range(10):
        y = tw.sin(y)
        y.register_hook(lambda g: held.append(any_session.stats().tensors))
    y.backward()
    assert held[-1] <= held[0] - 7 and held == sorted(held, reverse=True)


def test_a_deep_graph_needs_no_recursion():
    y = x = leaf(1)
    for _ in range(3000):
        y = y + x
    y.backward()
    assert x.grad.item() == 3001


def test_the_tensor_count_stays_flat_over_a_thousand_steps(any_session):
    w, target, counts = leaf([0, 0]), tw.asarray([0.25, -0.5]), set()
    for step in range(1000):
        loss = tw.sum((tw.tanh(w) - target) ** 2)
        loss.backward()
        with tw.no_grad():
            w -= 0.1 * w.grad
        w.clear_grad()
        if step % 111 == 0:
            counts.add(any_session.stats().tensors)
    assert counts == {3} and any_session.stats().round_trips == 0
    np.testing.assert_allclose(w.numpy(), np.arctanh([0.25, -0.5]))
