"""Scratch layouts for a writer and a reader that are not linear over bits, such as those with rows of 24."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layoutalg.algebra.tables import scramble_all
from layoutalg.hardware import banks
from layoutalg.hardware.memory import BANK_BYTES, BANKS, LANES, THREADS
from layoutalg.planning.movement.access import Memory, divide
from layoutalg.planning.movement.code import Code, Ints

_LINE_BITS = (BANKS * BANK_BYTES).bit_length() - 1


def swizzled_orders(code: Code, shape: tuple[int, ...], writer: Ints, reader: Ints) -> Iterator[Memory]:
    """Row-major and column-major order, each under the XOR swizzle that a greedy search finds best."""
    numbers = np.arange(np.prod(shape))
    transposed = numbers.reshape(*shape[-2::-1], shape[-1]).transpose(*reversed(range(len(shape) - 1)), -1)
    for addresses in (numbers, transposed.reshape(-1))[: 1 + (len(shape) > 2)]:
        plain = Memory("shared", "", addresses[None], conflict_cost=0)
        batches = [
            batch
            for atoms, loading in ((writer, False), (reader, True))
            for batch in divide(code, plain, plain.table(atoms), plain.sizes(), loading)[0]
        ]
        top = (len(numbers) * code.atom_bits // 8).bit_length()
        xor = _best_swizzle([(batch.addresses, batch.size) for batch in batches], top)
        start, within = np.divmod(addresses * code.atom_bits, 8)
        yield plain._replace(addresses=((scramble_all(start, xor) * 8 + within) // code.atom_bits)[None], xor=xor)


def _best_swizzle(accesses: list[tuple[Ints, int]], address_bits: int) -> tuple[int, ...]:
    def conflicts(xor: list[int]) -> int:
        scrambled = ((np.where(table >= 0, scramble_all(table, xor), table), size) for table, size in accesses)
        return sum(int(banks.extra_passes(table, size).sum()) for table, size in scrambled)

    lowest = max([BANK_BYTES, *(size for _, size in accesses)]).bit_length() - 1
    xor = [1 << bit for bit in range(address_bits)]
    stalls = conflicts(xor)
    while stalls:
        changes = [
            [image ^ (1 << bank_bit) * (bit == line_bit) for bit, image in enumerate(xor)]
            for line_bit in range(_LINE_BITS, address_bits)
            for bank_bit in range(lowest, _LINE_BITS)
        ]
        after = [conflicts(change) for change in changes]
        if min(after, default=stalls) >= stalls:
            break
        stalls, xor = min(after), changes[after.index(min(after))]
    return tuple(xor)


def coloured(code: Code, count: int, writer: Ints, reader: Ints) -> Memory:
    """A word for each atom, with banks from an edge colouring. It is slow, but there always is one.

    Each warp-wide store and each load is a vertex, and each atom an edge between its store and its load. No vertex
    has more than 32 edges, so by König's theorem 32 colours suffice.
    """
    ends = []
    for atoms in (writer, reader):
        access = np.arange(atoms.shape[1]) * (THREADS // LANES) + np.arange(THREADS)[:, None] // LANES
        end = np.full(count + 1, -1)
        end[atoms] = access
        ends.append(end[:count])
    moved = np.flatnonzero(ends[1] >= 0)
    stores = np.unique(ends[0][moved], return_inverse=True)[1]
    addresses = np.zeros(count, np.int64)
    colours = _colour_edges(list(zip(stores.tolist(), (~ends[1][moved]).tolist(), strict=True)))
    addresses[moved] = (stores * BANKS + colours) * code.per_word
    return Memory("shared", "", addresses[None])


def _colour_edges(edges: list[tuple[int, int]]) -> list[int]:
    colours = [0] * len(edges)
    edge_at: dict[int, dict[int, int]] = {vertex: {} for edge in edges for vertex in edge}
    for edge, (left, right) in enumerate(edges):
        free = [[colour for colour in range(BANKS) if colour not in edge_at[vertex]] for vertex in (left, right)]
        wanted = next((colour for colour in free[0] if colour in free[1]), free[0][0])
        # If `right` already uses it, swap two colours along the path from there, which cannot reach `left`.
        path, vertex, colour, other = [], right, wanted, free[1][0]
        while (step := edge_at[vertex].get(colour)) is not None:
            path.append((step, other))
            vertex, colour, other = sum(edges[step]) - vertex, other, colour
        for step, _ in path:
            for vertex in edges[step]:
                del edge_at[vertex][colours[step]]
        for step, colour in (*path, (edge, wanted)):
            colours[step] = colour
            for vertex in edges[step]:
                edge_at[vertex][colour] = step
    return colours
