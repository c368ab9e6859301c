"""Chooses the vectors that cover a row on the CPU, and how many of them are unrolled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from ..arguments import Fixed
from ..formats import FP8_LARGEST, ITEM_SIZE
from ..messages import Message
from ..reducers import REDUCERS
from ..reductions import Reduction
from ..tables import FEATURE, HEAD, Table
from ..target import Extent, Tile
from ..values import F32
from .compiler import vector_bytes

UNROLLED_COST, UNROLLED_VECTORS = 32, 16
MOST_LANES, HEADS_ABREAST = 16, 8
COSTLY = 16  # the cost of a variance, and of a sum of exponentials
COSTLY_VECTORS = 8  # Its states would wait for each other in scratch, which costs more than spilling a few.
DOT_BYTES = 32  # A dot product's order of sums follows the lanes, so every CPU uses the same ones.
PLAIN, FP8, PAIRS = "plain", "fp8", "pairs"  # how numbers are decoded


def plain(extent: Extent, work: str, cost: int, most_lanes: int = MOST_LANES) -> Tile:
    return _tile(*_row(extent), work, cost, most_lanes, vector_bytes(), PLAIN)


def for_reduction(reduction: Reduction, extent: Extent) -> Tile:
    message, cost = reduction.message, REDUCERS[reduction.reducer].cost
    if cost == COSTLY and (whole := _in_one_vector(extent)):
        return whole
    decoding = FP8 if message.operands[0].format in FP8_LARGEST else _decoding(message.tables)
    if decoding == PAIRS and len(reduction.outputs) > 1:  # An arg's masks over two registers take twice as long.
        decoding = PLAIN
    (heads, width), choices = _row(extent), (message.work, cost, MOST_LANES, vector_bytes(), decoding)
    # Only an unrolled row knows each lane's head when it is compiled.
    if heads > 1 and (as_one_head := _tile(1, heads * width, *choices)).vectors:
        return as_one_head._replace(joined=(heads, width))
    return _tile(heads, width, *choices)


def for_edges(message: Message, out: Table, extent: Extent, cost: int) -> Tile:
    if message.has_exponential and (whole := _in_one_vector(extent)):
        return whole
    register_bytes = DOT_BYTES if out.per == HEAD else vector_bytes()
    tile = _tile(*_row(extent), message.work, cost, MOST_LANES, register_bytes, _decoding([*message.tables, out]))
    if out.per != HEAD or not tile.vectors:
        return tile
    heads = operator.index(extent.heads)
    runs = -(-heads // min(HEADS_ABREAST, UNROLLED_VECTORS // tile.vectors))
    return tile._replace(heads_abreast=-(-heads // runs))


def with_fixed_row(extent: Extent, tile: Tile) -> Extent:
    """Compiles in a multiple of half a vector, which frees registers. Other widths share a kernel."""
    heads, width = _row(extent)
    if not tile.vectors or 2 * width % tile.lanes:
        return extent
    return extent._replace(heads=Fixed(heads) if tile.heads else heads, width=Fixed(width))


def _in_one_vector(extent: Extent) -> Tile | None:
    """A vector of an odd length takes several loads, which beats doing long arithmetic on two that overlap."""
    heads, width = _row(extent)
    return Tile(width, 1, 1) if heads == 1 and 0 < width < 8 else None


def _row(extent: Extent) -> tuple[int, int]:
    """A tile is compiled in, so a plan holds only for this very width."""
    return operator.index(extent.heads), operator.index(extent.width)


def _decoding(tables: Sequence[Table]) -> str:
    """Any other format would have to be shuffled into the order of the pairs."""
    return PAIRS if all(table.format == "bfloat16" for table in tables if table.per == FEATURE) else PLAIN


def _suits_pairs(width: int, lanes: int) -> bool:
    """A short row does not win back an odd number of registers, which is rounded up, nor gain with 64-byte ones."""
    registers = -(-width // lanes)
    return registers > 8 or (2 * lanes <= min(width, MOST_LANES) and registers % 2 == 0)


@functools.lru_cache(maxsize=1024)
def _tile(heads: int, width: int, work: str, cost: int, most_lanes: int, register_bytes: int, decoding: str) -> Tile:
    """FP8 and pairs are decoded as 16-bit numbers, of which a register holds twice as many."""
    in_register = register_bytes // ITEM_SIZE[work]
    is_paired = decoding == PAIRS and work == F32 and _suits_pairs(width, in_register)
    lanes = min(most_lanes, in_register << (decoding == FP8), 1 << (max(width, 1).bit_length() - 1)) << is_paired
    vectors = -(-width // lanes)
    most = COSTLY_VECTORS if cost == COSTLY else min(UNROLLED_COST // cost, UNROLLED_VECTORS)
    budget = max(most >> (lanes > in_register), 1)
    if heads * vectors <= budget:
        return Tile(lanes, heads, vectors, is_paired=is_paired)
    return Tile(lanes, int(heads == 1), vectors if vectors <= budget else 0, is_paired=is_paired)
