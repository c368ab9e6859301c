"""How each kind of processor is best asked for memory. No choice here changes a result's bits."""

from __future__ import annotations

from typing import NamedTuple

BEYOND_CACHE = 32 << 20  # bytes. From there on, a call runs at the speed of memory.


class Tuning(NamedTuple):
    """The defaults read memory as suits Zen 4. A choice that helps one processor slows another down."""

    cache_level: int = 2  # that rows are fetched into. L2 has room for twice as many on their way, on Zen 4.
    takes_bands: bool = False  # of long rows. They are sized for 16 registers of 32 bytes.

    # Rows that are read in order
    bytes_ahead: int = 2048
    bytes_ahead_to_decode: int = 1024  # for numbers of under four bytes
    short_rows_bytes_ahead: int = 2048  # where they are fetched into L1
    streams_unaided: bool = False  # unless decoding or short rows fill the processor's window with work
    braids: bool = False
    fans_out_from: int | None = None  # bytes in a row
    fans_out_over: int = 0  # edges in the average group. Shorter ones gain more from finding their rows in L1.

    # Rows that are read through an index
    overruns_rows: bool = True  # Its own prefetcher fetches past the end of one that is read in order.
    fetches_far: bool = False  # Its L1 can wait for so many lines that rows go there, from far ahead.
    finds_pages: bool = False
    takes_slabs: bool = False
    leading_lines: int | None = None  # Of a long row it asks for these alone, and the processor fetches the rest.
    reads_to_copy_winners: int = 0  # into panels. Where L3 is little faster than memory, each must be read more often.

    # The index itself
    index_bytes_ahead: int = 2048  # A processor loses track of a stream among scattered accesses.
    words_ahead: int = 64  # edges, for one scattered number each
    follows_edges: bool = False  # for a processor that is late with the edges' ends, weights and narrow rows too
    partitions_from: int = 1 << 18  # groups whose cursors overflow L2
    copies_weights_from: int = 1 << 19  # edges. Fewer weights are looked up among the rows.

    # Outputs
    totals_ahead: int = 48  # edges, for their rows in a table of unsorted totals
    cached_table_bytes: int = 256 << 10  # A smaller table of unsorted totals needs no prefetch.
    bypasses_from: int | None = None  # bytes that a call moves, from which it writes around the cache


DEFAULT = Tuning()
ZEN3 = Tuning(
    cache_level=1,  # It takes every level for L1.
    takes_bands=True,
    bytes_ahead=1024,
    bytes_ahead_to_decode=2048,
    streams_unaided=True,
    braids=True,
    fans_out_from=64,
    fans_out_over=4,
    overruns_rows=False,
    finds_pages=True,
    takes_slabs=True,
    bypasses_from=BEYOND_CACHE,
)
ZEN4 = Tuning(cached_table_bytes=1 << 20, bypasses_from=BEYOND_CACHE)
ZEN5 = Tuning(
    bytes_ahead_to_decode=8192,
    short_rows_bytes_ahead=8192,
    fetches_far=True,
    index_bytes_ahead=4096,
    words_ahead=128,
    copies_weights_from=1 << 22,
    totals_ahead=160,
    cached_table_bytes=1 << 20,
    bypasses_from=BEYOND_CACHE,
)
SKYLAKE = Tuning(
    cache_level=1,
    bytes_ahead_to_decode=4096,
    fans_out_from=128,
    overruns_rows=False,
    leading_lines=4,
    reads_to_copy_winners=16,
    follows_edges=True,
    partitions_from=1 << 17,
)
# By LLVM's names. Cascade Lake and Cooper Lake have Skylake's core and caches.
TUNINGS = {
    "znver3": ZEN3,
    "znver4": ZEN4,
    "znver5": ZEN5,
    "skylake-avx512": SKYLAKE,
    "cascadelake": SKYLAKE,
    "cooperlake": SKYLAKE,
}
