"""What people vmap outside deep learning, written once for Batchlift and for JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    xp: Any  # torch or jax.numpy
    vmap: Callable[..., Any]  # of (f, in_dims)
    grad: Callable[..., Any]
    hessian: Callable[..., Any]
    scan: Callable[..., Any]  # of (body, init, xs, length=)
    while_loop: Callable[..., Any]


class Workload(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # trees of NumPy arrays


def ode(lib: Library, batch: int, steps: int) -> Workload:
    """A predator-prey model by Runge-Kutta: the gradient by its rates."""

    def loss(rates: Any, start: Any) -> Any:
        def slope(y: Any) -> Any:
            meetings = y[0] * y[1]
            return lib.xp.stack(
                [rates[0] * y[0] - rates[1] * meetings, rates[2] * meetings - rates[3] * y[1]]
            )

        def step(y: Any, _: None) -> Any:
            h = 0.02
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + h / 2 * k2)
            k4 = slope(y + h * k3)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, y[0]

        return (lib.scan(step, start, None, length=200 * steps)[1] ** 2).mean()

    random = np.random.default_rng(0)
    arguments = (
        random.uniform(0.5, 1.5, (512 * batch, 4)),
        random.uniform(0.5, 1.5, (512 * batch, 2)),
    )
    return Workload(lib.vmap(lib.grad(loss), (0, 0)), arguments)


def kalman(lib: Library, batch: int, steps: int) -> Workload:
    """A Kalman filter: the likelihood's gradient by the transition matrix."""
    linalg = lib.xp.linalg

    def likelihood(transition: Any, sensing: Any, drift: Any, noise: Any, readings: Any) -> Any:
        def step(state: Any, reading: Any) -> Any:
            mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + drift
            surprise, seen = reading - sensing @ mean, sensing @ covariance
            spread = seen @ sensing.T + noise
            gain = linalg.solve(spread, seen).T
            misfit = surprise @ linalg.solve(spread, surprise) + linalg.slogdet(spread)[1]
            return (mean + gain @ surprise, covariance - gain @ seen), -misfit / 2

        return lib.scan(step, (lib.xp.zeros_like(drift[0]), 10 * drift), readings)[1].sum()

    random = np.random.default_rng(0)
    shared = (
        0.9 * np.eye(6) + random.normal(0, 0.03, (6, 6)),
        random.normal(size=(3, 6)),
        0.1 * np.eye(6),
        0.5 * np.eye(3),
    )
    readings = random.normal(size=(256 * batch, 50 * steps, 3))
    return Workload(
        lib.vmap(lib.grad(likelihood), (None, None, None, None, 0)), (*shared, readings)
    )


def newton(lib: Library, batch: int, steps: int) -> Workload:
    """Kepler's equation, to 1e-12."""

    def anomaly(mean: Any, eccentricity: Any) -> Any:
        def residual(x: Any) -> Any:
            return x - eccentricity * lib.xp.sin(x) - mean

        return lib.while_loop(
            lambda x: lib.xp.abs(residual(x)) > 1e-12,
            lambda x: x - residual(x) / (1 - eccentricity * lib.xp.cos(x)),
            mean,
        )

    random = np.random.default_rng(0)
    arguments = (
        random.uniform(0, 2 * np.pi, 100_000 * batch),
        random.uniform(0, 0.8, 100_000 * batch),
    )
    return Workload(lib.vmap(anomaly, (0, 0)), arguments)


def pairs(lib: Library, batch: int, steps: int) -> Workload:
    """A Matérn kernel of all pairs of points, in float32."""

    def kernel(x: Any, y: Any) -> Any:
        r = 5**0.5 * lib.xp.sqrt(((x - y) ** 2).sum())
        return (1 + r + r * r / 3) * lib.xp.exp(-r)

    random = np.random.default_rng(0)
    points = (random.normal(size=(count, 8)).astype(np.float32) for count in (2000 * batch, 2000))
    return Workload(lib.vmap(lib.vmap(kernel, (None, 0)), (0, None)), tuple(points))


def pinn(lib: Library, batch: int, steps: int) -> Workload:
    """A network's gradient of the mean squared residual of Poisson's equation."""

    def network(layers: Any, x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = lib.xp.tanh(weight @ x + bias)
        return (layers[-1][0] @ x + layers[-1][1])[0]

    def residual(layers: Any, x: Any) -> Any:
        return lib.xp.trace(lib.hessian(lambda x: network(layers, x))(x)) - lib.xp.sin(x).sum()

    def loss(layers: Any, points: Any) -> Any:
        return (lib.vmap(residual, (None, 0))(layers, points) ** 2).mean()

    random = np.random.default_rng(0)
    shapes = (64, 3), (64, 64), (64, 64), (1, 64)
    layers = tuple((random.normal(0, n**-0.5, (m, n)), random.normal(0, 0.1, m)) for m, n in shapes)
    return Workload(lib.grad(loss), (layers, random.normal(size=(1024 * batch, 3))))


# Each takes a library, and the factors by which to enlarge its batch and its number of steps.
WORKLOADS = {make.__name__: make for make in (ode, kalman, newton, pairs, pinn)}
