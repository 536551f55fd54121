"""Custom gradients, and the nodes of the tape."""

import pytest

import tensorwire as tw

pytestmark = pytest.mark.usefixtures("any_session")


def leaf(data, dtype="float64"):
    x = tw.asarray(data, dtype=dtype)
    x.stop_gradient = False
    return x


def function(name, forward, backward):
    return type(name, (tw.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


class SumAndProduct(tw.Function):
    @staticmethod
    def forward(ctx, x, scale, y):
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return x + y, "note", scale * x * y

    @staticmethod
    def backward(ctx, of_sum, of_product):
        x, y = ctx.saved_tensors
        return of_sum + of_product * ctx.scale * y, of_sum + of_product * ctx.scale * x


class Exp(tw.Function):
    @staticmethod
    def forward(ctx, x):
        y = tw.exp(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def test_custom_gradient_node():
    received = []

    class Six(tw.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            received.append((grad.item(), x.item()))
            return tw.full((1, 1), 6.0, dtype="float32")

    x = leaf([[1]], "float32")
    y = Six.apply(x)
    node = y.grad_node
    assert (node.name, node.num_inputs, node.num_outputs) == ("Six", 1, 1)
    twin = node.copy()
    twin.clear_saved()
    assert twin is not node and twin.name == "Six"
    y.backward(tw.full((1, 1), 5.0, dtype="float32"), retain_graph=True)
    assert (received, x.grad.item()) == ([(5.0, 1.0)], 6.0)
    assert [grad.item() for grad in node(tw.ones((1, 1), dtype="float32"))] == [6.0]
    with pytest.raises(tw.GradientError, match="Six"):
        twin(tw.ones((1, 1), dtype="float32"))


def test_a_built_in_node_has_the_same_interface(any_session):
    x, y = leaf([1, 2]), leaf(3)
    product = (x + 0) * y
    node = product.grad_node
    assert (node.name, node.num_inputs, node.num_outputs) == ("multiply", 2, 1)
    twin, held = node.copy(), any_session.stats().tensors
    node.clear_saved()
    assert [g.tolist() for g in twin([1, 10])] == [[3, 30], 21]
    with pytest.raises(tw.GradientError, match="takes 1 gradients"):
        twin()
    twin.clear_saved()
    assert any_session.stats().tensors == held - 1


def test_several_inputs_and_outputs():
    x, y = leaf(2), leaf(3)
    total, note, product = SumAndProduct.apply(x, 10, y)
    assert (note, total.grad_node.num_inputs, total.grad_node.num_outputs) == ("note", 2, 2)
    assert [g.item() for g in tw.grad(total + product, [x, y], retain_graph=True)] == [31, 21]
    assert [g.item() for g in tw.grad(product, [x, y], retain_graph=True)] == [30, 20]
    (first,) = tw.grad(product, x, create_graph=True)
    assert tw.grad(first, y)[0].item() == 10


def test_a_saved_result_is_differentiated_again_and_then_freed(any_session):
    x = leaf(0)
    (first,) = tw.grad(Exp.apply(2 * x), x, create_graph=True)
    assert tw.grad(first, x)[0].item() == 4
    del first
    assert any_session.stats().tensors == 1


def test_unused_and_constant_outputs():
    received = []

    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        sign = tw.sign(x)
        ctx.mark_non_differentiable(sign)
        return x * 2, x * 3, sign

    def backward(ctx, *grads):
        received.extend(g is None for g in grads)
        return grads[0] * 2

    x = leaf(1)
    double, _, sign = function("Three", forward, backward).apply(x)
    double.backward()
    assert (sign.stop_gradient, received, x.grad.item()) == (True, [False, True, True], 2)


def test_returning_the_input_leaves_it_a_leaf():
    x = leaf(2)
    function("Reverse", lambda ctx, x: x, lambda ctx, g: -g).apply(x).backward()
    assert x.is_leaf and x.grad.item() == -1


def test_backward_may_recompute():
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach()
        x.stop_gradient = False
        with tw.enable_grad():
            return tw.grad(x**3, x, grad)

    x = leaf(2)
    function("Checkpoint", lambda ctx, x: ctx.save_for_backward(x) or x**3, backward).apply(x).backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: tw.ones(3), r"Wrong\.backward.*\(2,\).*\(3,\)"),
        (lambda ctx, g: tw.ones((1, 2)), r"Wrong\.backward.*\(2,\).*\(1, 2\)"),
        (lambda ctx, g: (g, g), r"Wrong\.backward must return 1"),
        (lambda ctx, g: (), r"Wrong\.backward must return 1"),
    ],
)
def test_a_wrong_gradient_names_the_function(backward, message):
    with pytest.raises(tw.GradientError, match=message):
        function("Wrong", lambda ctx, x: x * 2, backward).apply(leaf([1, 2])).backward()


def test_a_function_in_a_program():
    with tw.static.program_guard(tw.static.Program()) as program:
        x = tw.static.data("x", (None,))
        x.stop_gradient = False
        (grad,) = tw.static.gradients(SumAndProduct.apply(x, 2, x)[2], x)
    assert tw.static.Executor().run(program, {"x": [1, 2, 3]}, [grad])[0].tolist() == [4, 8, 12]
