"""Finds the tiles that some query sees, and gathers strips with like numbers of them into slices.

How many there are is read on the host. While a CUDA graph is captured that cannot be done, and a
replay may hide other tiles, so then none is skipped.
"""

import bisect
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.program import parse

from .._shared import strips
from .._shared.intervals import Interval, Intervals
from .._shared.strip_softmax import Places
from .._shared.strips import TILE, Sequences, Slice
from .bounds import Bounds, picked

FAN = 16  # a run of tiles that may be live is looked into as this many shorter runs
RUNS_AT_ONCE = 2**12


def may_read(device: torch.device) -> bool:
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def live_slices(call: Call, x: Inputs, sequences: Sequences) -> Iterator[Slice]:
    device = x.query.device
    hides = call.mask_mod or _has_tables(call) or call.seqlens or call.band.count(None) == 1
    if not (hides and (call.max_k or call.kv_len) > TILE and may_read(device)):
        yield from strips.every_slice(call, sequences)
        return
    search = _Search(call, x, sequences)
    strip, tile = search.live_tiles()
    counts = torch.bincount(strip, minlength=len(search.top))
    ascending, order = counts.sort(stable=True)
    sizes, starts = ascending.tolist(), counts.cumsum(0) - counts
    order, counts, starts, tile = (t.to(device) for t in (order, counts, starts, tile))
    stop, offsets = len(sizes), torch.arange(TILE, device=device)
    while stop and (most := sizes[stop - 1]):
        alike = bisect.bisect_right(sizes, most * 3 // 4)
        start = max(stop - strips.strips_at_once(call, most * TILE), alike)
        own, slots = order[start:stop], torch.arange(most, device=device)
        tiles = tile[(starts[own, None] + slots).clamp_max(len(tile) - 1)]
        keys = tiles.where(slots < counts[own, None], -1)[..., None] * TILE + offsets
        whole = Slice(search.sequence[own], search.top[own], search.height, keys.flatten(1))
        yield from strips.fitted(call, whole)
        stop = start


class _Search:
    """All sequences' tiles of keys are numbered end to end. Lists of tiles are on the host."""

    def __init__(self, call: Call, x: Inputs, sequences: Sequences) -> None:
        self._call, self._x, self._sequences = call, x, sequences
        self.sequence, self.top = strips.strips_of(call, sequences)
        self.height = strips.height_of(call)
        reach = sequences.at(self.sequence).reach(call, self.top, self.height)
        sequence, low, high = torch.stack([self.sequence, *reach]).cpu()
        counts = _tiles_for((sequences.end * (sequences.queries > 0)).cpu())
        self._first_tiles = counts.cumsum(0) - counts
        self._owner = torch.repeat_interleave(counts)
        self._base = self._first_tiles[sequence]
        self._low = self._base + low // TILE
        self._high = (self._base + _tiles_for(high)).where(low < high, 0)
        self._levels = 1
        while FAN**self._levels < len(self._owner):
            self._levels += 1
        self._bounds: Bounds | None = None
        if call.mask_mod and len(self._owner) and not parse(call.mask_mod).beyond:
            self._bounds = Bounds(parse(call.mask_mod), x.extras)
            self._of_rows, finest = self._extremes(self._bounds)
            self._of_keys = [finest]
            while len(self._of_keys) < self._levels:
                self._of_keys.append({name: _pooled(x) for name, x in self._of_keys[-1].items()})

    def _extremes(self, bounds: Bounds) -> tuple[Intervals, Intervals]:
        device = self.top.device
        h = torch.arange(self._call.heads, device=device).view(1, -1, 1, 1)
        own = self._sequences.at(self.sequence.view(-1, 1, 1, 1))
        p = own.p(self.top.view(-1, 1, 1, 1) + torch.arange(self.height, device=device)[:, None])
        of_rows = bounds.extremes({"b": own.number, "h": h, "p": p})
        tile = torch.arange(len(self._owner), device="cpu") - self._first_tiles[self._owner]
        own = self._sequences.at(self._owner.to(device).view(-1, 1, 1, 1))
        j = own.j(tile.to(device).view(-1, 1, 1, 1) * TILE + torch.arange(TILE, device=device))
        return of_rows, bounds.extremes({"b": own.number, "h": h, "j": j})

    def live_tiles(self) -> tuple[Tensor, Tensor]:
        """Each one's strip, in ascending order, and its place among its sequence's tiles."""
        strip = torch.arange(len(self.top), device="cpu")
        found = self._within(strip, torch.zeros_like(strip), self._levels)
        strip, tile = (torch.cat(parts) for parts in zip(*found, strict=True))
        return strip, tile

    def _within(self, strip: Tensor, run: Tensor, level: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The live tiles in runs of `FAN ** level`."""
        length = FAN ** (level - 1)
        for own, wider in zip(strip.split(RUNS_AT_ONCE), run.split(RUNS_AT_ONCE), strict=True):
            run = (wider[:, None] * FAN + torch.arange(FAN, device="cpu")).flatten()
            strip = own.repeat_interleave(FAN)
            inside = (run * length < self._high[strip]) & ((run + 1) * length > self._low[strip])
            strip, run = strip[inside], run[inside]
            sure = torch.full_like(strip, not self._call.mask_mod, dtype=torch.bool)
            if self._bounds is not None:
                known = picked(self._of_rows, strip) | picked(self._of_keys[level - 1], run)
                sure, possible = self._bounds.result(known)
                strip, run, sure = strip[possible], run[possible], sure[possible]
            if level > 1:
                yield from self._within(strip, run, level - 1)
                continue
            tile = run - self._base[strip]
            live = sure & (not _has_tables(self._call))
            if not live.all():
                live[~live] = self._evaluated(strip[~live], tile[~live])
            yield strip[live], tile[live]

    def _evaluated(self, strip: Tensor, tile: Tensor) -> Tensor:
        """Whether each of these tiles shows a pair."""
        call, device = self._call, self.top.device
        step = max(1, strips.slice_scores(call) // (call.heads * self.height * TILE))
        strip, tile, offsets = strip.to(device), tile.to(device), torch.arange(TILE, device=device)
        found = torch.empty_like(strip, dtype=torch.bool)
        for some in (slice(start, start + step) for start in range(0, len(strip), step)):
            own, keys = strip[some], tile[some, None] * TILE + offsets
            part = Slice(self.sequence[own], self.top[own], self.height, keys)
            seen = Places(call, self._x, self._sequences, part).seen(self._x)
            found[some] = seen.flatten(1).any(1)
        return found.cpu()


def _has_tables(call: Call) -> bool:
    """Whether a tensor hides pairs, which only evaluating a tile can tell."""
    return bool(call.mask_shape or call.block or call.pick_block)


def _tiles_for(keys: Tensor) -> Tensor:
    return (keys + TILE - 1) // TILE


def _pooled(x: Interval) -> Interval:
    def runs(end: Tensor, filler: float) -> Tensor:
        return torch.nn.functional.pad(end, (0, -len(end) % FAN), value=filler).view(-1, FAN)

    return Interval(runs(x.low, math.inf).amin(1), runs(x.high, -math.inf).amax(1))
