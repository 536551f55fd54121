"""A coverage-guided run of the frame, instruction and program decoders. docs/security.md has the command.

An input's first byte picks the decoder. Arguments go to libFuzzer; the path of a saved input runs it again.
"""

import contextlib
import random
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent))
with atheris.instrument_imports(include=["tensorwire_shared", "tensorwire_server"]):
    from sharing.decoder_targets import SEEDS, damaged
    from tensorwire_shared.errors import TensorwireError

TARGETS = list(SEEDS)


def run_one(data):
    if data:
        with contextlib.suppress(TensorwireError):
            TARGETS[data[0] % len(TARGETS)](data[1:])


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    if rng.random() < 0.4:
        return atheris.Mutate(data, max_size)
    return (data[:1] + damaged(data[1:], rng))[:max_size]


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for number, seeds in enumerate(SEEDS.values()):
            for n, seed in enumerate(seeds):
                Path(corpus, f"{number}-{n}").write_bytes(bytes([number]) + seed)
        given = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup(sys.argv if given else [*sys.argv, corpus], run_one, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
