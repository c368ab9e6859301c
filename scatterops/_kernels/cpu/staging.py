"""A single column that is read through an index. A chunk's messages are first written side by side, on the stack.

That loop has no group's end to mispredict, so its loads overlap. `Column` then reads the messages as if in order.
"""

from __future__ import annotations

from ..control import runs
from ..formats import ITEM_SIZE
from ..messages import Message
from ..prefetching import follow_edges
from ..reductions import Reduction, Segments
from ..tables import Table
from ..values import minimum
from .chunk import Chunk
from .columns import MOST_LANES
from .target import host

CHUNK_BYTES = 16 << 10  # half of the smallest stack that Python gives a thread
TOGETHER = 8


def is_needed(message: Message, segments: Segments) -> bool:
    return bool(segments.scattered(message.tables))


def chunk_length(message: Message) -> int:
    return CHUNK_BYTES // ITEM_SIZE[message.work]


def staged(chunk: Chunk, segments: Segments) -> Reduction:
    """The chunk's reduction, over messages that are ready."""
    message, (place,) = chunk.reduction.message, chunk.row.places()
    item = ITEM_SIZE[message.work]
    margin = MOST_LANES * item  # The lanes that a column masks may lie this far outside the chunk.
    stack = host().local((CHUNK_BYTES + 2 * margin) // 8)
    ready = Table(stack.address + margin - chunk.begin * item, 0, item, message.work)
    for run in runs(chunk.begin, chunk.end, TOGETHER):
        follow_edges(message, segments.order, [segments.sources], place.batch, run[0])
        later = minimum(run[0] + host().tuning.words_ahead, chunk.row.extent.edges - len(run))
        for step, position in enumerate(run):
            for table in segments.scattered(message.tables):
                table.prefetch(place, segments.edge_at(later + step).row_of(table), level=1)
            ready.store(place, position, message.value(place, segments.edge_at(position)))
    return chunk.reduction._replace(message=Message("product", message.work, [ready]))
