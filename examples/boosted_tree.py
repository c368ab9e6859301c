"""A boosted tree from gradient and hessian histograms, with median leaves, in NumPy alone.

The printed digest covers every bit of the tree and its gains. It is the same on every run and thread count.
"""

import hashlib

import numpy as np

from scatterops import scatter_median, scatter_sum

ROWS, FEATURES, BINS, DEPTH = 200_000, 4, 32, 3

random = np.random.default_rng(0)
bins = random.integers(BINS, size=(ROWS, FEATURES))
truth = 3.0 * (bins[:, 0] > 9) + 2.0 * (bins[:, 2] > 20) + 1.0 * (bins[:, 3] > 15)
labels = truth + 0.1 * random.standard_cauchy(ROWS)  # Its outliers would ruin a mean.

# One round of boosting from a constant, for the pseudo-Huber loss.
base, scale = np.median(labels), 4.0
residuals = labels - base
damping = 1 / np.sqrt(1 + (residuals / scale) ** 2)
derivatives = np.stack([-residuals * damping, damping**3], axis=1)


def score(sums):
    return sums[..., 0] ** 2 / (sums[..., 1] + 1)


node_of, digest = np.zeros(ROWS, int), hashlib.sha256()
for level in range(DEPTH):
    nodes = 2**level
    histograms = [scatter_sum(derivatives, node_of * BINS + column, 0, dim_size=nodes * BINS) for column in bins.T]
    left = np.reshape(histograms, (FEATURES, nodes, BINS, 2)).swapaxes(0, 1).cumsum(axis=2)
    total = left[:, :, -1:]
    gains = (score(left) + score(total - left) - score(total)).reshape(nodes, -1)
    feature, threshold = np.divmod(gains.argmax(axis=1), BINS)
    node_of = 2 * node_of + (bins[np.arange(ROWS), feature[node_of]] > threshold[node_of])
    digest.update(gains.tobytes())
    print(f"level {level}:", ", ".join(f"x{f} > {t}" for f, t in zip(feature, threshold, strict=True)))

leaves = scatter_median(residuals, node_of, dim_size=2**DEPTH)
digest.update(leaves.tobytes())
assert np.abs(base + leaves[node_of] - truth).max() < 0.02
print("leaves:", (base + leaves).round(2), "\ndigest:", digest.hexdigest())
