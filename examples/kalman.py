"""Fit the noise of a Kalman filter to tracks of unequal lengths, by maximum likelihood.

Each track is a point that drifts in the plane. We see its position with noise, and sometimes not
at all.
"""

import numpy as np

import lodtensor as lt

F = np.eye(4) + np.eye(4, k=2)  # the state is (x, y, and their speeds)
H = np.eye(2, 4)
PUSHED = np.diag([0.0, 0.0, 1.0, 1.0])  # what the process noise acts on
TRUTH = {"push": 0.1, "noise": 0.7}


def tracks(rng, count):
    """Positions, and whether each was seen."""
    positions = []
    for length in rng.integers(5, 120, count):
        speeds = rng.normal(size=2) + np.cumsum(rng.normal(0, TRUTH["push"], (length, 2)), 0)
        positions.append(np.cumsum(speeds, 0) + rng.normal(0, TRUTH["noise"], (length, 2)))
    z = lt.LoDTensor.from_sequences(positions)
    return z, lt.LoDTensor(rng.random(len(z.data)) < 0.9, z.lod)


@lt.cell
def kalman(log_scales, row, state):
    """Returns twice the negative log-likelihood of the row, less a constant."""
    (z, is_seen), (mean, P) = row, state
    mean, P = F @ mean, F @ P @ F.T + lt.exp(2 * log_scales["push"]) * PUSHED
    error, S = z - H @ mean, H @ P @ H.T + lt.exp(2 * log_scales["noise"]) * np.eye(2)
    gain = lt.linalg.solve(S, H @ P).T * is_seen
    surprise = error @ lt.linalg.solve(S, error) + lt.linalg.slogdet(S).logabsdet
    return surprise * is_seen, (mean + gain @ error, P - gain @ S @ gain.T)


def loss(log_scales, data):
    return kalman(log_scales, data, init=(np.zeros(4), np.eye(4)))[0].mean()


def main():
    data = tracks(np.random.default_rng(0), 200)
    log_scales = {name: lt.parameter(0.0) for name in TRUTH}
    optimizer = lt.nn.Adam(log_scales, lt.nn.cosine_schedule(0.2, 150))
    gradient = lt.compile(lt.grad(loss))
    for _ in range(150):
        optimizer.step(gradient(log_scales, data))
    found = {name: float(lt.exp(each)) for name, each in log_scales.items()}
    for name, value in found.items():
        print(f"{name}: {value:.3f}, made with {TRUTH[name]}")
    return found


if __name__ == "__main__":
    main()
