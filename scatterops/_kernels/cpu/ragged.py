"""Short groups of uneven length, whose loops the processor cannot foresee.

Their narrow rows are taken a fixed number at a time, and those past a group's end are masked. The order is the same.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..control import Variable, loop, when
from ..formats import ITEM_SIZE
from ..tables import Table
from ..values import BOOL, I32, I64, Value, constant, minimum
from .chunk import Chunk, Piece

WIDEST_ROW = 32  # bytes. Reading wider ones in vain costs as much as a wrong guess.
ROWS_TOGETHER = 4
SAMPLE, FEWEST_CHANGES = 16, 5  # groups, and how many of them differ from the one before


def suits(chunk: Chunk) -> bool:
    tile, item = chunk.row.tile, ITEM_SIZE[chunk.reduction.message.tables[0].format]
    return tile.lanes > 1 and 0 < tile.unrolled_lanes * item <= WIDEST_ROW


def is_ragged(chunk: Chunk, offsets: Table) -> Value:
    """Groups of one length would take up to twice as long with masks."""
    groups, edges, verdict = chunk.last - chunk.first, chunk.end - chunk.begin, Variable(constant(False, BOOL))
    with when((groups > SAMPLE) & (groups <= edges) & (edges <= ROWS_TOGETHER * groups)):
        changes = Variable(0)
        for group in loop(chunk.first, chunk.first + SAMPLE):
            changes.add((offsets[group + 2] - offsets[group + 1] != offsets[group + 1] - offsets[group]).to(I64))
        verdict.set(changes.get() >= FEWEST_CHANGES)
    return verdict.get()


def positions(piece: Piece, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Loops over a piece, and may repeat the last. Each comes with whether it is new, unless it surely is."""
    for first in loop(piece.begin, piece.end, ROWS_TOGETHER):
        yield first, None
        left = (piece.end - first).to(I32).spread(lanes)  # x86 would branch on a lone condition.
        for later in range(1, ROWS_TOGETHER):
            yield minimum(first + later, piece.end - 1), left > later
