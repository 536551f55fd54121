"""Small programs to serve, and calls of them."""

import numpy as np

import tensorwire as tw
from tensorwire import static


def program_of(fn, **inputs):
    """Each input is a shape, or a shape and a dtype."""
    with static.program_guard(static.Program()) as program:
        declared = {name: spec if isinstance(spec[0], tuple) else (spec,) for name, spec in inputs.items()}
        results = fn(*(static.data(name, *spec) for name, spec in declared.items()))
        for name, value in results.items() if isinstance(results, dict) else [("y", results)]:
            program.output(name, value)
    return program


def scaling(factor):
    weight = tw.asarray(np.full(1000, float(factor)))
    return program_of(lambda x: x * weight[: x.shape[1]], x=("batch", "length"))


def run(member, name, **feed):
    return member.http.post(f"/v1/programs/{name}/run", json={"feed": feed})


def result(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]["y"]["data"]
