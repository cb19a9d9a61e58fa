"""The ring's plan: which rows of a rank's queries meet which rows of another's keys."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from attn_dispatch.contract.call import Call, Window
from attn_dispatch.parallel.zigzag import Zigzag


class Piece(NamedTuple):
    """One call of `attention()`. Rows are counted within their rank's shard."""

    queries: range
    keys: range
    window: Window | None = None
    align: Literal["top_left", "bottom_right"] = "top_left"


class Visit(NamedTuple):
    """All that one rank computes with another's keys."""

    pieces: tuple[Piece, ...]
    spans: tuple[range, ...]  # the keys that are seen at all; only they travel, end to end

    @property
    def rows(self) -> int:
        return sum(map(len, self.spans))

    def place_of(self, keys: range) -> range:
        """Where some of a shard's keys lie among those that travel."""
        start = sum(max(min(span.stop, keys.start) - span.start, 0) for span in self.spans)
        return range(start, start + len(keys))


@dataclass(frozen=True)
class Schedule:
    queries: Zigzag
    keys: Zigzag
    band: Window
    shift: int  # query `i` sits at key `i + shift`
    _visits: dict[tuple[int, int], Visit] = field(default_factory=dict, compare=False)

    @property
    def ranks(self) -> int:
        return self.queries.ranks

    @functools.cached_property
    def hops(self) -> list[int]:
        """At hop `h`, rank `r` has the keys of rank `r - h`. Those that no rank needs are gone."""
        everyone = range(self.ranks)
        needed = (h for h in everyone[1:] if any(self.visit(r, r - h).pieces for r in everyone))
        return [0, *needed]

    def visit(self, reader: int, owner: int) -> Visit:
        """Ranks count round the ring."""
        pair = reader % self.ranks, owner % self.ranks
        if pair not in self._visits:
            pieces = self._pieces(*pair)
            self._visits[pair] = Visit(tuple(pieces), _union([piece.keys for piece in pieces]))
        return self._visits[pair]

    def _pieces(self, reader: int, owner: int) -> list[Piece]:
        if reader == owner and self.queries == self.keys and self.band == (None, 0):
            rows = range(self.queries.sizes[reader])  # they are in order, so plainly causal
            return [Piece(rows, rows, self.band)] if rows else []
        pieces = [
            piece
            for positions, first_query in _runs(self.queries, reader, self.shift)
            for keys, first_key in _runs(self.keys, owner, 0)
            if (piece := _piece(positions, keys, self.band, first_query, first_key))
        ]
        return _joined(pieces)


_schedule = functools.lru_cache(maxsize=64)(Schedule)


def schedule_of(call: Call, ranks: int) -> Schedule:
    shift = call.kv_len - call.q_len if call.align == "bottom_right" else 0
    return _schedule(Zigzag(call.q_len, ranks), Zigzag(call.kv_len, ranks), call.band, shift)


def _runs(zigzag: Zigzag, rank: int, shift: int) -> Iterator[tuple[range, int]]:
    """A shard's runs of consecutive positions, each with the row that it starts at."""
    row = 0
    for run in _union(list(zigzag.chunks(rank))):
        yield _moved(run, shift), row
        row += len(run)


def _moved(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _union(ranges: list[range]) -> tuple[range, ...]:
    spans: list[range] = []
    for rows in sorted(filter(None, ranges), key=lambda rows: rows.start):
        if spans and rows.start <= spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(spans[-1].stop, rows.stop))
        else:
            spans.append(rows)
    return tuple(spans)


def _piece(
    positions: range, keys: range, band: Window, first_query: int, first_key: int
) -> Piece | None:
    """A rectangle of scores, cut down to the rows and columns that the band touches."""
    left, right = band
    top, bottom, first, end = positions.start, positions.stop, keys.start, keys.stop
    if left is not None:
        bottom, first = min(bottom, keys.stop + left), max(first, positions.start - left)
    if right is not None:
        top, end = max(top, keys.start - right), min(end, positions.stop + right)
    if top >= bottom or first >= end:
        return None
    rows = _moved(range(top, bottom), first_query - positions.start)
    columns = _moved(range(first, end), first_key - keys.start)
    left = None if left is None or first >= bottom - 1 - left else left
    right = None if right is None or end - 1 <= top + right else right
    if left is None and right is None:
        return Piece(rows, columns)
    if left is None and right == first - top:
        return Piece(rows, columns, (None, 0))
    # Flash kernels hang every other band from the bottom right corner.
    overhang = bottom - end
    window = None if left is None else left - overhang, None if right is None else right + overhang
    return Piece(rows, columns, window, "bottom_right")


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Make one call of any two neighbours that hide nothing, until none are left."""
    for first, second in itertools.permutations(pieces, 2):
        if first.window or second.window:
            continue
        if first.queries == second.queries and first.keys.stop == second.keys.start:
            both = Piece(first.queries, range(first.keys.start, second.keys.stop))
        elif first.keys == second.keys and first.queries.stop == second.queries.start:
            both = Piece(range(first.queries.start, second.queries.stop), first.keys)
        else:
            continue
        return _joined([both, *(piece for piece in pieces if piece not in (first, second))])
    return pieces
