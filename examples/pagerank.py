"""PageRank on a SciPy matrix, without torch."""

import numpy as np
import scipy.sparse

from scatterops import from_sparse, propagate, scatter_sum

PAGES, LINKS, DAMPING = 1_000, 5_000, 0.85

random = np.random.default_rng(0)
sources, targets = random.integers(PAGES, size=LINKS), (PAGES * random.random(LINKS) ** 3).astype(int)
out_degree = scatter_sum(np.ones(LINKS), sources, dim_size=PAGES)
is_dead_end = out_degree == 0
follow = scipy.sparse.coo_array((1 / out_degree[sources], (targets, sources)), shape=(PAGES, PAGES))

graph, weight = from_sparse(follow)  # sorted once, for all the steps
rank, change = np.full(PAGES, 1 / PAGES), np.inf
while change > 1e-12:
    jump = (1 - DAMPING + DAMPING * rank[is_dead_end].sum()) / PAGES
    rank, previous = DAMPING * propagate(rank, graph, weight) + jump, rank
    change = np.abs(rank - previous).sum()

solved = np.linalg.solve(np.eye(PAGES) - DAMPING * follow.toarray(), np.ones(PAGES))
assert np.allclose(rank, solved / solved.sum(), rtol=1e-8, atol=0)
for page in np.argsort(-rank)[:3]:
    print(f"page {page}: {rank[page]:.4f}")
