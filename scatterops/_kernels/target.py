"""What a kernel may ask of the processor that it is compiled for. The CPU and CUDA each implement it."""

from __future__ import annotations

import abc
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from .values import F32, I32, U16, U32, Value, active_builder, as_value, lane_numbers, select


class Extent(NamedTuple):
    """The sizes of a call. A row of features is `heads` runs of `width` numbers."""

    batches: Any
    edges: Any
    groups: Any
    heads: Any
    width: Any


class Tile(NamedTuple):
    """How a kernel covers a row. Unlike an `Extent`, it is compiled in."""

    lanes: int  # numbers in a vector
    heads: int = 0  # heads, where their loop is unrolled
    vectors: int = 0  # vectors in a head, where their loop is unrolled
    team: int = 1  # CUDA threads that share a row
    is_paired: bool = False  # as in `Place`
    heads_abreast: int = 1  # heads whose dot products are summed in one vector
    joined: tuple[int, int] | None = None  # the true heads and width of a row that is covered as one head
    bands: tuple[int, int] | None = None  # vectors in each band of a head, and in its last

    @property
    def unrolled_lanes(self) -> int:
        """Of a whole row, or 0 where a loop covers it."""
        return self.heads * self.vectors * self.lanes

    def vectors_in(self, width: Any) -> Any:
        return self.vectors or (width + (self.lanes - 1)) // self.lanes


class Place(NamedTuple):
    """One vector of a row. A head's last vector is moved back to end with it, so that none needs a mask."""

    batch: Any
    head: Any
    column: Any
    lanes: int
    slot: Any  # the vector's number in the row
    repeated: Any = 0  # leading lanes that the previous vector also covers
    is_paired: bool = False  # In registers the even columns come first, and then the odd ones.
    lane_heads: tuple[int, ...] = ()  # each lane's head, counted from `head`, where a vector may span several

    def fresh(self) -> Value:
        columns = lane_numbers(self.lanes)
        return (columns.evens_first() if self.is_paired else columns) >= as_value(self.repeated, I32)


FIRST_COLUMN = Place(batch=0, head=0, column=0, lanes=1, slot=0)


class Row(abc.ABC):
    """The part of a row of features that this thread covers."""

    batch: Any

    @abc.abstractmethod
    def heads(self) -> Iterable[Any]: ...

    def runs_of_heads(self) -> Iterable[list[Any]]:
        """Consecutive heads to take together. The last run may repeat some."""
        return ([head] for head in self.heads())

    @abc.abstractmethod
    def places_in(self, head: Any, is_hot: bool = False) -> Iterator[Place]:
        """`is_hot` marks a short body that runs for every edge, and is worth unrolling."""

    @abc.abstractmethod
    def total(self, value: Value) -> Value:
        """The sum of a scalar over the threads that share the row."""

    @abc.abstractmethod
    def is_leader(self) -> Value:
        """True in one of the threads that share the row."""

    def places(self, is_hot: bool = False) -> Iterator[Place]:
        for head in self.heads():
            yield from self.places_in(head, is_hot)


class Team:
    """Threads that share one long item of work. This base is a thread alone."""

    size = 1
    in_flight = 1  # loads that a member should issue before it uses one
    rank: Any = 0

    def combine(self, value: Value, operation: Callable[[Value, Value], Value]) -> Value:
        """Gives every member the combination of all members' values."""
        return value


def round_to_bfloat16(value: Value) -> Value:
    """In the low half of 32 bits."""
    single = value.to(F32)
    bits = single.view(U32)
    return select(single.is_nan(), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


class Target(abc.ABC):
    prefetches: bool  # A GPU hides latency behind other warps instead.
    overruns_rows = False  # Its own prefetcher runs past the end of a scattered row that is read in order.
    follows_edges = False  # Its own prefetcher is late with tables that have a few bytes an edge.
    fetches_far = False  # It takes scattered rows into L1, from far ahead.
    tails_in_flight = 1  # partial states that a thread loads before it merges one
    run_length: int  # consecutive elements worth giving to one thread

    @abc.abstractmethod
    def load(self, address: Value, kind: str, lanes: int = 1) -> Value: ...

    @abc.abstractmethod
    def store(self, address: Value, value: Value) -> None: ...

    def prefetch(self, address: Value, offset: Any = 0, level: int | None = None) -> None:
        raise NotImplementedError

    def follow(self, table: Any, row: Value, batch: Any = 0) -> None:
        raise NotImplementedError

    @abc.abstractmethod
    def each(self, count: Any) -> Iterator[Value]:
        """A parallel loop."""

    def each_run(self, count: Any) -> Iterator[list[Value]]:
        """The same, over runs of as many numbers as a thread takes in one vector."""
        return ([number] for number in self.each(count))

    def suspects(self, keys: Any, edges: Value, groups: Value, ascending: bool) -> Iterator[Value]:
        """A parallel loop over at least those positions of an index that are at fault."""
        return self.each(edges)

    @abc.abstractmethod
    def each_by_team(self, count: Any) -> Iterator[tuple[Value, Team]]:
        """A parallel loop over long items."""

    @abc.abstractmethod
    def rows(self, count: Any, extent: Extent, tile: Tile) -> Iterator[tuple[Value, Row]]:
        """A parallel loop over `count` rows of every batch."""

    @abc.abstractmethod
    def report(self, fault: Any, position: Any, value: Any, limit: Any) -> None:
        """Records bad input for `faults.raise_fault`. The first report is kept."""

    def from_bfloat16(self, bits: Value) -> Value:
        return (bits.to(U32) << 16).view(F32)

    def to_bfloat16(self, value: Value) -> Value:
        return round_to_bfloat16(value).to(U16)

    @abc.abstractmethod
    def from_half(self, bits: Value) -> Value: ...

    @abc.abstractmethod
    def to_half(self, value: Value) -> Value: ...

    @abc.abstractmethod
    def exp(self, value: Value) -> Value:
        """For arguments that are at most 0, or NaN."""

    def log(self, value: Value) -> Value:
        """For finite arguments that are at least 1, or NaN."""
        return self.math("log", value)

    @abc.abstractmethod
    def math(self, name: str, value: Value) -> Value:
        """C's `log` or `sqrt`."""

    def choose(self, condition: Value, yes: Value, no: Any) -> Value:
        """`select`, on a condition that follows no pattern and is more than one comparison of floats."""
        return select(condition, yes, no)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """For a product that is exact, and so gives the same sum whether or not it is fused."""
        return total + a * b

    @abc.abstractmethod
    def rounded_product(self, a: Value, b: Value) -> Value:
        """A float64 product that is never fused into a following sum, so every device gives the same bits."""


_active: contextvars.ContextVar[Target] = contextvars.ContextVar("target")
target = _active.get


def emit(builder: ir.IRBuilder, processor: Target, body: Callable[[], None]) -> None:
    """Runs `body` so that its values and loops become code for `processor`."""

    def run() -> None:
        active_builder.set(builder)
        _active.set(processor)
        body()

    contextvars.copy_context().run(run)
