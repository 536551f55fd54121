"""Solve Poisson's equation on a square by conjugate gradients, in one round trip.

Every iteration ends in a test of convergence. Op by op, the client has to wait for each one. Under `tw.jit` the loop
and its test run on the server. It uses the server in TENSORWIRE_URL, or starts a private one.
"""

import argparse
import sys

import numpy as np

import tensorwire as tw


def laplacian(u):
    """The five-point stencil, with zeros beyond the edges: a positive definite matrix that is never stored."""
    result = 4 * u
    result[1:] -= u[:-1]
    result[:-1] -= u[1:]
    result[:, 1:] -= u[:, :-1]
    result[:, :-1] -= u[:, 1:]
    return result


def conjugate_gradient(multiply, b, tolerance, limit):
    """The x for which `multiply(x)` is `b`, and the number of iterations, which is at most `limit`."""
    start = tw.sum(b * b)

    def unfinished(x, residual, direction, error, count):
        return (error > tolerance**2 * start) & (count < limit)

    def iterate(x, residual, direction, error, count):
        image = multiply(direction)
        length = error / tw.sum(direction * image)
        residual = residual - length * image
        new_error = tw.sum(residual * residual)
        return x + length * direction, residual, residual + new_error / error * direction, new_error, count + 1

    x, *_, count = tw.static.while_loop(unfinished, iterate, (tw.zeros_like(b), b, b, start, 0))
    return x, count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128, help="points along each side (default: %(default)s)")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="the relative residual (default: %(default)s)")
    options = parser.parse_args()
    if options.size < 1 or not options.tolerance > 0:
        parser.error("the size and the tolerance must be positive")
    b = np.random.default_rng(0).normal(size=(options.size, options.size))

    with tw.connect() as session:
        for mode, solve in ("eager", conjugate_gradient), ("jit", tw.jit(conjugate_gradient)):
            waits = session.stats().round_trips
            x, count = tw.to_numpy(solve(laplacian, tw.asarray(b), options.tolerance, 20 * options.size))
            waits = session.stats().round_trips - waits
            residual = np.linalg.norm(laplacian(x) - b) / np.linalg.norm(b)  # checked here, by NumPy
            print(f"{mode:5}  iterations {count}  relative residual {residual:.1e}  round trips {waits}")


if __name__ == "__main__":
    try:
        main()
    except tw.TensorwireError as error:
        sys.exit(f"conjugate_gradient: {error}")
