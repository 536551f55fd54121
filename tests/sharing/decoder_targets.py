"""The decoders as functions of bytes, valid inputs for each, and a way to damage those.

The seeded tests and the fuzzer share them. A target may return, or raise a TensorwireError, and nothing else.
"""

import io

import numpy as np

from tensorwire_shared import dtypes, program_file, wire
from tensorwire_shared.attributes import ELEMENT_KIND, AttrKind, Var
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ProtocolError
from tensorwire_shared.instructions import decode_op
from tensorwire_shared.ops import OPS
from tensorwire_shared.program_file import SavedProgram, Slot
from tensorwire_shared.registry import REQUIRED
from tensorwire_shared.specs import WEAK, spec_from_wire, spec_of
from tensorwire_shared.structures import DENSE

NUMBERS = [0, 1, -1, 2, 3, 64, 65, 2**31, 2**62, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e308, np.inf, np.nan, True]
WORDS = ["", "cpu", "gpu:0", "NHWC", "...", "operand", "write", "ij,jk->ik", "\0", "O", "a,b", *dtypes.BY_NAME]
ODD = [*NUMBERS, *WORDS, None, b"", b"\xc1", (), (0,), (None,), ((),), (1, 2), (0, 0, 0), {}, {"a": 1}, {b"a": ()}]


def reader_of(data, step=1 << 20):
    source = io.BytesIO(data)

    def receive(target):
        if not (count := source.readinto(target[:step])):
            raise ProtocolError("the input has ended")
        return count

    return wire.FrameReader(receive)


def frames(data):
    """Messages that each declare 24 bytes of tensor data."""
    reader = reader_of(data)
    while True:
        reader.header()
        reader.fill(memoryview(bytearray(16)))
        reader.skip_to(24)


def instruction(data):
    """An op's instruction with its call unpacked, and specs in place of the operands' ids."""
    fields = wire.unpack(data)
    decode_op(fields)
    match fields:
        case (call, outputs, *operands):
            decode_op((wire.pack(call), outputs, *operands))
            specs = [spec_from_wire(operand, symbolic=True) for operand in operands]
            decoded = Call.from_wire(call)
            assert Call.from_wire(wire.unpack(decoded.packed)).packed == decoded.packed
            decoded.infer(specs)


def block(data):
    decoded = Block.from_wire(wire.unpack(data))
    assert Block.from_wire(wire.unpack(decoded.packed)) == decoded
    bind(decoded, list(decoded.params.values()), None)


def program(data):
    saved = program_file.read(io.BytesIO(data), "the input")
    wanted = [var for slot in saved.outputs.values() for var in slot.variables]
    bind(saved.block, list(saved.block.params.values()), None, results=wanted)


def step(name, inputs, output, **attrs):
    return Instruction(Call(name, attrs), inputs, (output,))


def saved_program(width=2):
    """The file of y = x @ w + 1, where w is twice the identity."""
    params = {0: spec_of((None, width), dtypes.float64), 1: spec_of((width, width), dtypes.float64)}
    body = Block(params, [step("matmul", (0, 1), 2), step("add", (2, (1.0,)), 3)])
    feeds, outputs = {"x": Slot(DENSE, (0,))}, {"y": Slot(DENSE, (3,))}
    return b"".join(SavedProgram(body, feeds, outputs, {1: 2 * np.eye(width)}, {}, (), 0).pieces())


def nested_branches(depth):
    """A block that gives -x from inside `depth` branches."""
    params = {0: spec_of((), dtypes.float64)}
    inner = Block(params, [step("negative", (0,), 1)], [1])
    for _ in range(depth):
        inner = Block(
            params, [step("cond", (0, 0), 1, branches=[inner, Block(params, [], [0])], captures=[Var(1)])], [1]
        )
    return inner


def _loop():
    params = {0: WEAK[int], 1: spec_of((), dtypes.float64)}
    test, body = Block(params, [step("less", (1, (5,)), 2)], [2]), Block(params, [step("add", (1, (1,)), 2)], [2])
    return Block({0: params[1]}, [step("while_loop", (0,), 1, cond=test, body=body)], [1])


_PLAIN = {
    AttrKind.STRING: "ij,jk->ik",
    AttrKind.BOOL: True,
    AttrKind.SCALAR: wire.unpack(Call("full", {"shape": [], "fill_value": 2, "dtype": "int64"}).packed)[1][
        "fill_value"
    ][1],
    AttrKind.DTYPE: "float32",
    AttrKind.PLACE: "cpu",
    AttrKind.INDEX: (0, (None, None, 2)),
    AttrKind.BLOCK: nested_branches(0).to_wire(),
}


def _instructions():
    for name, op in sorted(OPS.items()):
        for everything, shape in (False, (2, 2)), (True, (2, 2)), (True, (2, 2, 2, 2)):
            attrs = {}
            for key, param in op.params.items():
                if everything or param.default is REQUIRED:
                    value = (
                        param.choices[0] if param.choices else _PLAIN.get(ELEMENT_KIND.get(param.kind, param.kind), 1)
                    )
                    attrs[key] = (param.kind.value, (value, value) if param.kind in ELEMENT_KIND else value)
            yield wire.pack(((name, attrs), 9, *[("float64", shape, "cpu", "NCHW")] * op.min_inputs))


_MESSAGE = wire.frame(wire.pack((1, 0, [("sync", 2), 7], [(1, ("int64", (3,), "cpu", "NCHW"))])))
SEEDS = {
    frames: [(_MESSAGE + wire.frame(bytes(10)) + b"\xc4\x0e" + bytes(14)) * 2, wire.error_frame(ProtocolError("no"))],
    instruction: list(dict.fromkeys(_instructions())),
    block: [nested_branches(2).packed, _loop().packed, wire.unpack(saved_program())["block"]],
    program: [saved_program()],
}


def altered(value, rng):
    """`value` with one part of it, at any depth, replaced, dropped or repeated."""
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        rest = {other: item for other, item in value.items() if other != key}
        return rest if rng.random() < 0.1 else value | {key: altered(value[key], rng)}
    if isinstance(value, tuple) and value and rng.random() < 0.95:
        n = rng.randrange(len(value))
        return (*value[:n], *[altered(value[n], rng)] * rng.choices((0, 1, 2), (1, 18, 1))[0], *value[n + 1 :])
    if isinstance(value, bytes) and rng.random() < 0.9:
        return damaged(value, rng)
    alike = NUMBERS if isinstance(value, int | float) else WORDS if isinstance(value, str) else ODD
    return rng.choice(rng.choice([alike, ODD]))


def damaged(data, rng):
    """Mostly still msgpack, so that the damage gets past the first check."""
    if rng.random() < 0.85:
        try:
            return wire.pack(altered(wire.unpack(data), rng))
        except ValueError:
            pass
    at = rng.randrange(len(data) + 1)
    patch = rng.choice([rng.randbytes(1), rng.randbytes(4), b"", b"\x91" * 1000 + b"\0", b"\xd6\xff\0\0\0\0"])
    return data[:at] + patch + data[at + rng.choice((0, 1, 1, 1, 4, len(data))) :]
