"""Four programs as a NumPy user writes them. `np` is NumPy or tensorwire.numpy, and each ends by reading its answer."""

from typing import Any


def heat(np: Any, side: int = 1000, steps: int = 100) -> list[float]:
    x = np.linspace(-1, 1, side)
    xx, yy = np.meshgrid(x, x)
    u = np.where(np.hypot(xx, yy) < 0.3, 100.0, 0.0)
    for step in range(steps):
        before = u.copy()
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        if step % 10 == 0 and np.allclose(u, before):
            break
    return [float(u.max()), float(np.trapezoid(np.trapezoid(u, x), x))]


def k_means(np: Any, count: int = 100_000, features: int = 16, k: int = 8, rounds: int = 10) -> list[float]:
    rng = np.random.default_rng(0)
    blobs = [rng.normal(3 * n, 1, size=(count // k, features)) for n in range(k)]
    points = rng.permutation(np.concatenate(blobs))
    centres = np.array([blob[0] for blob in blobs])
    for _ in range(rounds):
        distances = np.linalg.norm(points[:, np.newaxis] - centres, axis=2)
        labels = np.argmin(distances, axis=1)
        centres = np.array([points[labels == n].mean(axis=0) for n in range(k)])
    return [float(np.mean(np.min(distances, axis=1) ** 2)), float(np.bincount(labels).max())]


def option_prices(np: Any, paths: int = 100_000, steps: int = 100) -> list[float]:
    spot, strike, rate, volatility, years = 100.0, 105.0, 0.05, 0.2, 1.0
    dt = years / steps
    shocks = np.random.default_rng(0).standard_normal((paths, steps))
    returns = (rate - 0.5 * volatility**2) * dt + volatility * np.sqrt(dt) * shocks
    prices = np.hstack([np.full((paths, 1), spot), spot * np.exp(np.cumsum(returns, axis=1))])
    european = np.maximum(prices[:, -1] - strike, 0)
    asian = np.maximum(prices.mean(axis=1) - strike, 0)
    barrier = np.where(np.any(prices > 140, axis=1), 0, european)
    values = [np.exp(-rate * years) * np.mean(payoff) for payoff in (european, asian, barrier)]
    return [float(x) for x in (*values, np.std(european, ddof=1), np.percentile(prices[:, -1], 5))]


def image_statistics(np: Any, height: int = 2000, width: int = 3000) -> list[float]:
    rows, columns = np.ogrid[:height, :width]
    scene = 128 + 80 * np.sin(rows / 90) * np.cos(columns / 70)
    noise = np.random.default_rng(0).integers(-20, 21, (height, width, 3))
    image = np.clip(scene[..., None] + noise, 0, 255).astype(np.uint8)
    gray = np.dot(image, [0.299, 0.587, 0.114])
    low, high = np.percentile(gray, [2, 98])
    stretched = np.clip((gray - low) / (high - low), 0, 1)
    counts, _ = np.histogram(stretched, bins=256, range=(0, 1))
    shares = counts[counts > 0] / counts.sum()
    dy, dx = np.gradient(stretched)
    edges = np.hypot(dx, dy)
    found = [
        *image.mean(axis=(0, 1)),
        np.median(gray),
        stretched.std(),
        -np.sum(shares * np.log2(shares)),
        edges.mean(),
    ]
    return [float(x) for x in found]


PROGRAMS = {
    "Heat stencil: 100 steps on 1000x1000": heat,
    "k-means: 10 rounds on 100,000 points of 16 features": k_means,
    "Option pricing: 100,000 paths of 100 steps": option_prices,
    "Image statistics: 2000x3000 in colour": image_statistics,
}
