"""Draw tokens in a few vectorised passes over the vocabulary, without sorting it."""

import math
from typing import Any, NamedTuple

from numba import int64, uint64

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load, load_first, store
from radixserve.kernels.cpu.functions import LOG2_E, exp2
from radixserve.kernels.cpu.memory import Floats, Ints, Longs, Pointer
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import (
    LANES,
    Vector,
    broadcast,
    count_from,
    lane,
    largest_lane,
    maximum,
    minimum,
    smallest_lane,
    sum_lanes,
    to_floats,
    true_lanes,
    where,
    word_lane,
)

Unsigned = Any  # 64 bits that wrap around


class Sampling(NamedTuple):
    logits: Rows
    vocabulary: int
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    seed: Longs
    slots: Ints
    positions: Ints
    result: Ints
    scratch: Rows  # for each thread, the vocabulary rounded up to whole vectors


@kernel(Sampling)
def sample(jobs: Pointer, row: int, worker: int) -> None:
    job = jobs[0]
    logits, size, slot = job.logits.data + row * job.logits.stride, job.vocabulary, job.slots[row]
    highest = highest_of(logits, size)
    if job.temperature[slot] == 0 or not math.isfinite(highest):
        job.result[row] = first_reaching(logits, size, highest)
        return

    weights = job.scratch.data + worker * job.scratch.stride
    floor = -math.inf
    if 0 < job.top_k[slot] < size:
        for start in range(0, size, LANES):
            store(weights + start, 1.0)
        floor = _cutoff(logits, weights, size, highest, float(job.top_k[slot]))
    total = _weigh(logits, size, highest, floor, LOG2_E / job.temperature[slot], weights)
    if job.top_p[slot] < 1:
        floor = max(floor, _cutoff(logits, weights, size, highest, float(job.top_p[slot] * total)))
    key = _mix(_mix(uint64(job.seed[slot])) + uint64(job.positions[row]))
    job.result[row] = _race(logits, weights, size, floor, job.min_p[slot], key)


@compiled
def highest_of(logits: Floats, size: int) -> float:
    """The largest logit that isn't NaN."""
    highest = broadcast(-math.inf)
    for start in range(0, size, LANES):
        highest = maximum(load_first(logits + start, size - start, -math.inf), highest)
    return float(largest_lane(highest))


@compiled
def first_reaching(logits: Floats, size: int, value: float) -> int:
    for start in range(0, size, LANES):
        if true_lanes(load_first(logits + start, size - start, math.nan) >= value):
            for token in range(start, size):
                if logits[token] >= value:
                    return token
    return 0


@compiled
def _weigh(logits: Floats, size: int, highest: float, floor: float, scale: float, weights: Floats) -> float:
    """Write each token's probability over the likeliest's, or 0 if below `floor`, and return their sum."""
    total = broadcast(0.0)
    for start in range(0, size, LANES):
        vector = load_first(logits + start, size - start, math.nan)
        exponent = maximum((vector - highest) * scale, -math.inf)
        weight = where(vector >= floor, exp2(exponent), 0.0)
        store(weights + start, weight)
        total += weight
    return float(sum_lanes(total))


@compiled
def _cutoff(logits: Floats, weights: Floats, size: int, highest: float, target: float) -> float:
    """The largest logit such that the tokens that reach it weigh at least `target`.

    This is a bisection whose bounds move on to the nearest logits, so it ends in about ten passes.
    """
    low, high = -math.inf, highest
    while low < high:
        # Until there is a lower bound, double the distance from the highest logit.
        pivot = (low + high) / 2 if low > -math.inf else high - max(highest - high, 4.0)
        pivots = broadcast(pivot)
        if lane(pivots, 0) <= low:
            pivots = broadcast(high)
        mass, above, below = broadcast(0.0), broadcast(math.inf), broadcast(-math.inf)
        for start in range(0, size, LANES):
            vector = load_first(logits + start, size - start, math.nan)
            reaches = vector >= pivots
            mass += where(reaches, load(weights + start), 0.0)
            above = minimum(where(reaches, vector, math.inf), above)
            below = maximum(where(reaches, -math.inf, vector), below)
        if sum_lanes(mass) >= target:
            low = smallest_lane(above)
        else:
            high = largest_lane(below)
    return high


@compiled
def _race(logits: Floats, weights: Floats, size: int, floor: float, min_p: float, key: Unsigned) -> int:
    """The Gumbel-max, in the form of the kept token with the largest weight / -log(1 - u).

    The top 32 bits of each uniform u come in vectors. As -log(1 - u) >= u, they rule out all but a few
    tokens, and only those get the rest of their 52 bits and a logarithm.
    """
    winner, best = 0, 0.0
    for start in range(0, size, LANES):
        words = _mix_words(_mix_words(count_from(start) ^ key) + (key >> uint64(32)))
        least_u = to_floats(words >> 9) * 2.0**-23
        contenders = true_lanes(load(weights + start) > least_u * (best * 0.9999))
        token = start
        while contenders:
            if contenders & 1 and logits[token] >= floor and weights[token] >= min_p:
                low_bits = int64(_mix(key + uint64(token)) >> uint64(44))
                u = (word_lane(words, token - start) + (low_bits + 0.5) * 2.0**-20) * 2.0**-32
                score = weights[token] / -math.log1p(-u)
                if score > best:
                    winner, best = token, score
            contenders >>= 1
            token += 1
    return winner


@inlined
def _mix(x: Unsigned) -> Unsigned:
    """SplitMix64."""
    x += uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


@inlined
def _mix_words(x: Vector) -> Vector:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
