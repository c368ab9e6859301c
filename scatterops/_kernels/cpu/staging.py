"""A single column that is read through an index. A chunk's messages are first written side by side, on the stack.

That loop has no group's end to mispredict, so its loads overlap. `Column` then reads the messages as if in order.
"""

from __future__ import annotations

from ..control import runs
from ..formats import ITEM_SIZE
from ..messages import Message
from ..reducers import REDUCERS, ExtremeWithArg
from ..reductions import Reduction, Segments
from ..tables import GROUP, Table
from ..values import is_float, minimum
from .chunk import Chunk
from .target import host

MOST_EDGES = 4096  # in a chunk
MARGIN = 16  # The lanes that a column masks may lie this far outside the chunk.
TOGETHER, EDGES_AHEAD = 8, 64


def is_needed(message: Message, segments: Segments) -> bool:
    return bool(segments.scattered(message.tables))


def is_possible(reduction: Reduction, segments: Segments) -> bool:
    """A staged message knows its position, but neither its group nor its edge."""
    message, has_arg = reduction.message, isinstance(REDUCERS[reduction.reducer], ExtremeWithArg)
    return (
        is_float(message.work)
        and all(table.role != GROUP for table in message.tables)
        and not (has_arg and segments.order is not None)
        and reduction.output_rows is None
    )


def staged(chunk: Chunk, segments: Segments) -> Reduction:
    """The chunk's reduction, over messages that are ready."""
    message, (place,) = chunk.reduction.message, chunk.row.places()
    item, stack = ITEM_SIZE[message.work], host().local((MOST_EDGES + 2 * MARGIN) * ITEM_SIZE[message.work] // 8)
    ready = Table(stack.address + (MARGIN - chunk.begin) * item, 0, item, message.work)
    # Offsets that change during the call must not overrun the stack.
    for run in runs(chunk.begin, minimum(chunk.end, chunk.begin + MOST_EDGES), TOGETHER):
        later = minimum(run[0] + EDGES_AHEAD, chunk.row.extent.edges - len(run))
        for step, position in enumerate(run):
            for table in segments.scattered(message.tables):
                table.prefetch(place, segments.edge_at(later + step).row_of(table), level=1)
            ready.store(place, position, message.value(place, segments.edge_at(position)))
    return chunk.reduction._replace(message=Message("product", message.work, [ready]))
