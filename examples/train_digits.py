"""Train a small network on handwritten digits, first op by op and then as a static program.

Either way the data and the weights stay on the server, and the client waits for it once an epoch. It uses the server
in TENSORWIRE_URL, or starts a private one. The digits are the copy of E. Alpaydin and C. Kaynak's data set that
scikit-learn ships.
"""

import itertools
import sys

import numpy as np
from sklearn.datasets import load_digits

import tensorwire as tw

EPOCHS = 12
BATCH = 64
HELD_OUT = 360
SIZES = (64, 128, 10)


class Network:
    def __init__(self):
        self.layers = [
            (tw.random.normal((rows, columns), std=(2 / rows) ** 0.5, dtype="float32"), tw.zeros(columns, "float32"))
            for rows, columns in itertools.pairwise(SIZES)
        ]
        for weight, bias in self.layers:
            weight.stop_gradient = bias.stop_gradient = False
        self.optimiser = tw.optim.AdamW(self.layers, lr=0.01)
        self.total_loss = tw.zeros((), "float32")

    def logits(self, images):
        (w1, b1), (w2, b2) = self.layers
        return tw.nn.relu(images @ w1 + b1) @ w2 + b2

    def step(self, images, labels):
        loss = tw.nn.cross_entropy(self.logits(images), labels)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.total_loss += loss.detach()


def as_program(step):
    """Record one step. The program captures the network's tensors, and each run writes to them."""
    program, executor = tw.static.Program(), tw.static.Executor()
    with tw.static.program_guard(program):
        step(tw.static.data("images", (None, SIZES[0]), "float32"), tw.static.data("labels", (None,), "int64"))
    return lambda images, labels: executor.run(program, feed={"images": images, "labels": labels})


def train(session, mode, images, labels):
    tw.random.seed(0)
    network, waits = Network(), session.stats().round_trips
    step = as_program(network.step) if mode == "program" else network.step
    starts = range(0, len(labels) - HELD_OUT, BATCH)
    for epoch in range(1, EPOCHS + 1):
        order = HELD_OUT + tw.random.permutation(len(labels) - HELD_OUT)
        network.total_loss[...] = 0
        for start in starts:
            batch = order[start : start + BATCH]
            step(images[batch], labels[batch])
        with tw.no_grad():
            correct = tw.argmax(network.logits(images[:HELD_OUT]), axis=1) == labels[:HELD_OUT]
        loss, correct = tw.to_numpy((network.total_loss / len(starts), correct))  # the epoch's one wait
        print(f"{mode:8} epoch {epoch:2}  loss {loss:.4f}  held-out accuracy {correct.mean():.2%}")
    waits = session.stats().round_trips - waits
    print(f"{mode}: {correct.sum()} of {correct.size} held-out digits right, {waits} round trips in {EPOCHS} epochs")


def main():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    with tw.connect() as session:
        images, labels = tw.asarray(digits.data[order] / 16, "float32"), tw.asarray(digits.target[order], "int64")
        for mode in "eager", "program":
            train(session, mode, images, labels)


if __name__ == "__main__":
    try:
        main()
    except tw.TensorwireError as error:
        sys.exit(f"train_digits: {error}")
