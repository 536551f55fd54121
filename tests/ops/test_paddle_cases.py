"""Results and gradients recorded from PaddlePaddle 3.3.1, one call a line in paddle_cases.jsonl.

A case has `op`, `args`, `kwargs` and the expected `out`. One with a `cotangent` has an entry in `grads` for each tensor
in `args`.
"""

import json
import operator
from pathlib import Path

import numpy as np
import pytest

import tensorwire as tw

CASES = [json.loads(line) for line in Path(__file__).with_name("paddle_cases.jsonl").read_text().splitlines()]
pytestmark = pytest.mark.usefixtures("connected")


def array_of(record):
    return np.array(record["data"], record["dtype"]).reshape(record["shape"])


def argument(value, tensors):
    if isinstance(value, list):
        return tuple(argument(item, tensors) for item in value)
    if isinstance(value, dict):
        value = tw.asarray(array_of(value))
        value.stop_gradient = value.dtype.kind != "f"
        tensors.append(value)
    return value


def assert_recorded(tensor, record, case):
    expected = array_of(record)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=case["rtol"], atol=case["atol"], strict=True)


def test_no_case_is_lost():
    assert len({case["id"] for case in CASES}) == 166


@pytest.mark.parametrize("case", CASES, ids=operator.itemgetter("id"))
def test_result_and_gradients_are_paddles(case):
    tensors, options = [], {name: argument(value, []) for name, value in case["kwargs"].items()}
    if case["op"] == "increment":
        options["inplace"] = False
    out = operator.attrgetter(case["op"])(tw)(*argument(case["args"], tensors), **options)
    assert_recorded(out, case["out"][0], case)
    if case["grads"]:
        out.backward(array_of(case["cotangent"]))
        for tensor, record in zip(tensors, case["grads"], strict=True):
            if record:
                assert_recorded(tensor.grad, record, case)
