"""Approximate tandem repeats in a sequence of op tokens, in about O(n log n) time."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from stridescope.reports.blocks.ordering import count_live_values

_MIN_SIMILARITY = 0.8
_MIN_APPROXIMATE_PERIOD = 6
"""The instances of a shorter pattern must be equal."""
_MIN_REPEATED_TOKEN_COUNT = 6
_PHASE_COUNT = 3
_MAX_CANDIDATE_COUNT = 8
_MAX_INNER_COVERAGE = 0.7
"""If shorter repeats cover more of a pattern, they are the blocks and the pattern is a group of them."""


class TokenSequence(NamedTuple):
    tokens: Sequence[int]
    producers: Sequence[Sequence[int]]
    """The positions of each token's inputs."""
    is_merge: Sequence[bool]
    """Whether each token joins branches that contain a layer, as the end of a residual connection does."""
    last_uses: Sequence[int]
    """The position of each token's last consumer."""
    boundary_scores: Sequence[tuple[int, ...]]
    """How likely a block is to start at each token, and at the end, given equal numbers of live values."""


class _PeriodicRange(NamedTuple):
    """`tokens[i] == tokens[i + period]` for all `i` in `range(start, stop - period)`."""

    start: int
    stop: int
    period: int


def find_repeats(sequence: TokenSequence) -> list[list[int]]:
    """Return disjoint repeats in ascending order, each as the boundaries of its two or more instances."""
    finder = _RepeatFinder(sequence)
    candidates, extents = [], defaultdict[int, list[range]](list)
    for seed in finder.seeds:
        if any(seed.start + seed.period in extent for extent in extents[seed.period][-1:]):
            continue
        if boundaries := finder.grow_repeat(seed):
            extents[seed.period].append(range(boundaries[0], boundaries[-1] - seed.period))
            candidates.append((-finder.score_repeat(boundaries), boundaries, seed))
    heapq.heapify(candidates)
    repeats = []
    while candidates:
        _, boundaries, seed = heapq.heappop(candidates)
        start, stop = boundaries[0], boundaries[-1]
        if finder.is_taken.find(1, start, stop) < 0:
            finder.is_taken[start:stop] = b"\1" * (stop - start)
            repeats.append(boundaries)
            continue
        for free_seed in finder.iterate_free_seeds(seed.period, start, stop):
            if boundaries := finder.grow_repeat(free_seed):
                heapq.heappush(candidates, (-finder.score_repeat(boundaries), boundaries, free_seed))
    return sorted(repeats)


def _iterate_periodic_ranges(tokens: Sequence[int]) -> Iterator[_PeriodicRange]:
    """Yield maximal ranges of at least one and a half periods, by matching windows of doubling width."""
    window_ids, width = list(tokens), 1
    while True:
        last_positions: dict[int, int] = {}
        stops: dict[int, int] = {}
        for position, window_id in enumerate(window_ids):
            period = position - last_positions.get(window_id, position)
            last_positions[window_id] = position
            if width <= period < 2 * width and position >= stops.get(period, 0):
                start, stop = position - period, position + width
                while start and tokens[start - 1] == tokens[start - 1 + period]:
                    start -= 1
                while stop < len(tokens) and tokens[stop] == tokens[stop - period]:
                    stop += 1
                stops[period] = stop
                yield _PeriodicRange(start, stop, period)
        if len(last_positions) == len(window_ids):
            return
        pair_ids: dict[tuple[int, int], int] = {}
        pairs = zip(window_ids, window_ids[width:], strict=False)
        window_ids, width = [pair_ids.setdefault(pair, len(pair_ids)) for pair in pairs], 2 * width


class _RepeatFinder:
    def __init__(self, sequence: TokenSequence) -> None:
        self._tokens, self._producers, self._is_merge, self._last_uses, self._boundary_scores = sequence
        self._live_counts = count_live_values(self._producers)
        self.is_taken = bytearray(len(self._tokens))
        self.seeds: list[_PeriodicRange] = []
        self._periods = [0] * len(self._tokens)
        """The period of the longest pattern with a merge that has three or more equal instances around each token."""
        for seed in sorted(_iterate_periodic_ranges(self._tokens), key=lambda seed: (seed.period, seed.start)):
            start, stop, period = seed
            inner_count = sum(0 < 2 * other <= period for other in self._periods[start:stop])
            is_long_enough = period >= _MIN_APPROXIMATE_PERIOD or stop - start >= 2 * period
            is_regular = stop - start >= 3 * period
            if is_regular or (is_long_enough and inner_count <= _MAX_INNER_COVERAGE * (stop - start)):
                self.seeds.append(seed)
                if is_regular and any(self._is_merge[start : start + period]):
                    self._periods[start:stop] = [period] * (stop - start)

    def iterate_free_seeds(self, period: int, start: int, stop: int) -> Iterator[_PeriodicRange]:
        """Yield the longest range with `period` in each part of `range(start, stop)` that no repeat has taken."""
        while (start := self.is_taken.find(0, start, stop)) >= 0:
            end = taken if (taken := self.is_taken.find(1, start, stop)) >= 0 else stop
            mismatches = [i for i in range(start, end - period) if self._tokens[i] != self._tokens[i + period]]
            before, after = max(pairwise([start - 1, *mismatches, end - period]), key=lambda pair: pair[1] - pair[0])
            if 2 * (after - before - 1) >= period:
                yield _PeriodicRange(before + 1, after + period, period)
            start = end

    def score_repeat(self, boundaries: list[int]) -> float:
        """Return the number of tokens that folding hides, less the variation in the instances' lengths."""
        lengths = sorted(stop - start for start, stop in pairwise(boundaries))
        median = lengths[len(lengths) // 2]
        score = sum(length - abs(length - median) for length in lengths) - median
        return score if any(self._is_merge[boundaries[0] : boundaries[-1]]) else score / 2

    def grow_repeat(self, seed: _PeriodicRange) -> list[int]:
        """Cut `seed` into instances and add similar neighbors. Return the boundaries, or nothing if too few remain."""
        start, stop, period = seed
        live_counts = {
            first: self._live_counts[first] + self._live_counts[first + period]
            for first in range(start, min(start + period, stop - period + 1))
        }
        # Blocks meet where the fewest values are live.
        min_count = min(live_counts.values())
        phases = [first for first, count in live_counts.items() if count == min_count]
        phases = heapq.nlargest(_PHASE_COUNT, phases, key=lambda first: self._boundary_scores[first + period])
        boundaries = max((self._extend_boundaries(list(range(first, stop + 1, period))) for first in phases), key=len)
        return boundaries if (len(boundaries) - 2) * period >= _MIN_REPEATED_TOKEN_COUNT else []

    def _extend_boundaries(self, boundaries: list[int]) -> list[int]:
        reference = range(*boundaries[-2:])
        if self._count_outputs(reference) > 1 and len(boundaries) < 4:
            # Two short, equal op sequences that cut through several values are usually a coincidence.
            return boundaries if len(reference) >= 4 * _MIN_APPROXIMATE_PERIOD else []
        has_merge = any(self._is_merge[reference.start : reference.stop])
        if len(reference) >= _MIN_APPROXIMATE_PERIOD * (1 if has_merge else 2):
            for direction in (-1, 1):
                boundaries.reverse()
                while (end := self._find_next_boundary(boundaries[-1], direction, reference)) is not None:
                    boundaries.append(end)
        return boundaries

    def _count_inputs(self, instance: range) -> int:
        return len({source for position in instance for source in self._producers[position] if source < instance.start})

    def _count_outputs(self, instance: range) -> int:
        return sum(self._last_uses[position] >= instance.stop for position in instance)

    def _find_next_boundary(self, boundary: int, direction: int, reference: range) -> int | None:
        """Return the other end of the instance next to `boundary` that is most similar to `reference`."""
        tokens, period = self._tokens, len(reference)
        pattern = tokens[reference.start : reference.stop]
        unmatched, match_count, candidates = Counter(pattern), 0, []
        for length in range(1, period * 3 // 2 + 1):
            end = boundary + direction * length
            position = end - (direction > 0)
            if not 0 <= position < len(tokens) or self.is_taken[position]:
                break
            unmatched[tokens[position]] -= 1
            match_count += unmatched[tokens[position]] >= 0
            if (similarity := 2 * match_count / (length + period)) >= _MIN_SIMILARITY:
                candidates.append((similarity, end))
        for _, end in heapq.nlargest(_MAX_CANDIDATE_COUNT, candidates):
            instance = range(*sorted((boundary, end)))
            if tokens[instance.start : instance.stop] == pattern or self._is_variant(instance, reference):
                return end
        return None

    def _is_variant(self, instance: range, reference: range) -> bool:
        """Return whether `instance`, whose ops are similar to those of `reference`, is also connected like it."""
        period = len(reference)
        # One and a half encoder layers resemble a decoder layer, but they belong to a repeat of their own.
        other_period = self._periods[instance[len(instance) // 2]]
        if other_period != period and 0.5 < other_period / period < 1.75:
            return False
        is_inside_branch = instance.start and 0 <= self._last_uses[instance.start - 1] - instance.stop <= period / 4
        return (
            not is_inside_branch
            and (instance.start > reference.start or self._tokens[instance.start] == self._tokens[reference.start])
            and max(self._count_inputs(instance), 1) == max(self._count_inputs(reference), 1)
            and self._count_outputs(instance) <= max(self._count_outputs(reference), 1)
        )
