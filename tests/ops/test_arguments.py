"""Arguments of the random, linear algebra and transform functions, beyond what their ops take."""

import numpy as np
import pytest

import tensorwire as tw
from tensorwire import fft, linalg, random

pytestmark = pytest.mark.usefixtures("connected")


@pytest.mark.parametrize("draw", [random.normal, random.uniform])
@pytest.mark.parametrize("form", [list, np.array, tw.asarray])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_array_parameters_give_what_numbers_give(draw, form, dtype):
    def seeded(first, second):
        random.seed(3)
        return draw((4, 2), first, second, dtype=dtype).numpy()

    expected = np.stack([seeded(-1, 2)[:, 0], seeded(0.5, 3)[:, 1]], 1)
    np.testing.assert_allclose(seeded(form([-1, 0.5]), form([2, 3])), expected, atol=1e-6, strict=True)


def test_a_draw_goes_where_its_parameters_are(other):
    assert random.normal(2, std=tw.ones(2, device=other)).place == other


def test_a_parameter_may_change_between_calls_of_a_jit_function():
    noise = tw.jit(lambda mean: random.normal(2, mean, 0, dtype="float32"))
    assert [noise(1.0).tolist(), noise(2.0).tolist()] == [[1, 1], [2, 2]]


def test_seeding_with_nothing_starts_somewhere_new():
    states = {random.seed() or random.get_state() for _ in range(3)}
    assert len(states) == 3


def test_tensordot_takes_its_axes_as_an_array():
    x = np.arange(6.0).reshape(2, 3)
    assert tw.tensordot(x, x, np.array([[0], [0]])).tolist() == (x.T @ x).tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: random.uniform(0, 1, (3,)), "shape is the first"),
        (lambda: random.normal(2, np.zeros((3, 2))), r"\(3, 2\)"),
        (lambda: random.normal(2, std=np.nan), "NaN"),
        (lambda: random.uniform(2, -3e38, 3e38, dtype="float32"), "finite range of float32"),
        (lambda: random.uniform(2, 0, 1e5, dtype="float16"), "finite range of float16"),
        (lambda: random.set_state(5), "a state is"),
        (lambda: tw.nn.layer_norm(np.ones(2), eps=-1), "eps"),
        (lambda: tw.tensordot(np.ones(2), np.ones(2), -1), "count"),
        (lambda: tw.tensordot(np.ones(2), np.ones(2), (0, 0, 0)), "two lists"),
        (lambda: linalg.norm(np.ones(2), "fro"), "no norm"),
        (lambda: linalg.norm(np.ones((2, 2, 2)), 1), "3 axes"),
        (lambda: fft.fftfreq(4, dtype="int32"), "floating"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(tw.TensorwireError, match=message):
        mistake()
