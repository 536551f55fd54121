"""A malformed rule is refused when it is registered, and leaves nothing behind."""

import pytest

from tensorwire.tensor import rules
from tensorwire_shared.errors import NotFoundError


@pytest.fixture
def undeclared(monkeypatch):
    monkeypatch.setattr(rules, "RULES", {})
    return rules.RULES


@pytest.mark.parametrize(
    ("name", "function", "culprit"),
    [
        ("sin", lambda grad: grad, "grad"),
        ("sin", lambda g, y: g, "y"),
        ("sin", lambda g, y_like: g, "y_like"),
        ("add", lambda g, z: g, "z"),
        ("sum", lambda g, axes: g, "axes"),
        ("sin", lambda g, wanted: g, "wanted"),
        ("sin", lambda *xs: xs, r"\*xs"),
        ("sin", lambda g, **attrs: g, r"\*\*attrs"),
        ("sum", lambda g, *, axis: g, "axis"),
    ],
)
def test_a_parameter_that_cannot_be_supplied(undeclared, name, function, culprit):
    with pytest.raises(TypeError, match=f"the gradient of {name} asks for {culprit}, and can have only"):
        rules.gradient(name, function)
    assert not undeclared


def test_a_joint_rule_is_for_no_one_input(undeclared):
    with pytest.raises(TypeError, match="asks for i,"):
        rules.joint_gradient("add", lambda g, i: [g, g])


@pytest.mark.parametrize(
    ("functions", "each"), [([], False), ([None, None], False), ([lambda g: g] * 3, False), ([lambda g: g] * 2, True)]
)
def test_the_wrong_number_of_functions(undeclared, functions, each):
    with pytest.raises(TypeError, match="the gradient of add takes 1 to"):
        rules.gradient("add", *functions, each=each)
    assert not undeclared


DECLARATIONS = [
    lambda name: rules.gradient(name, lambda g: g),
    lambda name: rules.joint_gradient(name, lambda g: [g]),
    lambda name: rules.refuse_gradient(name, "a reason"),
    rules.no_gradient,
]


@pytest.mark.parametrize("declare", DECLARATIONS)
@pytest.mark.parametrize("name", ["sin", "argmax", "while_loop"])
def test_a_second_declaration(declare, name):
    with pytest.raises(TypeError, match="declared twice"):
        declare(name)


@pytest.mark.parametrize("declare", DECLARATIONS)
def test_an_unknown_op(declare):
    with pytest.raises(NotFoundError, match="sine"):
        declare("sine")


def test_a_sound_rule_is_kept(undeclared):
    rules.gradient("sum", lambda g, x_like, axis, attrs: g)
    assert undeclared["sum"].for_input(0).needs == ("g", "x_like", "axis", "attrs")
