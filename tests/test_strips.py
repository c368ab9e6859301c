"""A few very long rows on the CPU, cut into strips of columns."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import strips

from .graphs import GRAPHS, offsets_of
from .libraries import BFLOAT16
from .paths import bits_of, calls_to, numbers
from .specialisations import stop_replaying

EDGES, GROUPS = 100, 9


@pytest.mark.parametrize(("width", "dtype"), [(2 * strips.STRIP, np.float32), (3 * strips.STRIP + 5, BFLOAT16)])
def test_strips_give_the_bits_of_whole_rows(monkeypatch, width, dtype):
    """With a group that spans two chunks, strided rows, an `out` that joins, and a weight for each row."""
    stop_replaying(monkeypatch)
    index, src = GRAPHS["hub"](EDGES, GROUPS), numbers(EDGES, width + 3).astype(dtype)[::-1, 3:]

    def calls():
        return [
            so.segment_csr(src, offsets_of(index, GROUPS)),
            *so.scatter_max(src, index, 0),
            so.scatter_mean(src, index, 0, src[:GROUPS].copy()),
            so.scatter_softmax(src, index, 0),
            so.propagate(src, np.stack([np.arange(EDGES), index]), numbers(EDGES), dim_size=GROUPS),
        ]

    cut, in_strips = calls_to(monkeypatch, strips, "as_batches"), bits_of(calls())
    monkeypatch.setattr(strips, "can_be_cut", lambda extent: False)
    assert bits_of(calls()) == in_strips
    assert len(cut) == 5


def test_bad_offsets_leave_every_strip_as_it_was():
    src, out = np.ones((4, 2 * strips.STRIP + 1), np.float32), np.zeros((2, 2 * strips.STRIP + 1), np.float32)
    with pytest.raises(IndexError, match="indptr has 5"):
        so.segment_csr(src, np.array([0, 2, 5]), out)
    assert not out.any()
