"""Teaches schemathesis our media types, and gives its requests real names, so that they get past the look-up."""

import os
import random

import msgpack
import schemathesis

from tensorwire_shared.ops import OPS

rng = random.Random(0)


def packed(value):
    return msgpack.packb(value, default=lambda unusual: getattr(unusual, "data", 0), unicode_errors="replace")


@schemathesis.serializer("application/msgpack")
def as_msgpack(context, value):
    return packed(value)


@schemathesis.serializer("application/x-npy")
def as_npy(context, value):
    return b"\x93NUMPY\x01\x00" + packed(value)


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.method.upper() != "DELETE" and rng.random() < 0.9:
        name = rng.choice(["add", "sum", rng.choice(sorted(OPS))]) if "/ops/" in case.path else "common"
        real = {"session": os.environ["SESSION"], "tensor": os.environ["TENSOR"], "name": name}
        if case.path.endswith(("batches", "cancel", "stream")):
            real["session"] = os.environ["BATCH_SESSION"]
        elif case.method.upper() == "PUT":
            del real["name"]
        case.path_parameters = {key: real.get(key, value) for key, value in case.path_parameters.items()}
