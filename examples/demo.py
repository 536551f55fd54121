"""Classify handwritten digits by nearest neighbour, on a Tensorwire server.

It uses the server in TENSORWIRE_URL, with TENSORWIRE_TOKEN, or starts a private one. The digits are the copy of
E. Alpaydin and C. Kaynak's data set that scikit-learn ships.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import tensorwire as tw

KNOWN = 1200  # how many digits have their labels given; the rest are classified


def nearest_labels(known, labels, unknown):
    """For each row of `unknown`, the label of the closest row of `known`."""
    # |u - k|² is |u|² - 2 u·k + |k|², and |u|² does not change which k is closest.
    distances = tw.sum(known * known, axis=1) - 2 * (unknown @ known.T)
    return labels[tw.argmin(distances, axis=1)]


def main():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    pixels, answers = digits.data[order].astype(np.float32), digits.target[order]

    with tw.connect() as session:
        best = next((place for place in session.places if place.kind == "gpu"), session.places[0])
        landing = "cpu" if "cpu" in session.places else best
        images = tw.asarray(pixels, device=landing).copy_to(best, blocking=False)
        labels = tw.asarray(answers[:KNOWN], device=landing).copy_to(best, blocking=False)
        result = nearest_labels(images[:KNOWN], labels, images[KNOWN:])

        # Nothing has waited for the server yet, and describing a tensor does not either.
        print(f"transport:   {session.transport}")
        print(f"shape:       {result.shape}")
        print(f"dtype:       {result.dtype}")
        print(f"place:       {result.place}")
        correct = result.numpy() == answers[KNOWN:]
        print(f"accuracy:    {correct.mean():.2%} ({correct.sum()} of {correct.size} digits)")
        print(f"round trips: {session.stats().round_trips}")


if __name__ == "__main__":
    try:
        main()
    except tw.TensorwireError as error:
        sys.exit(f"demo: {error}")
