"""Scratch layouts for a writer and a reader that are not linear over bits, such as those with rows of 24.

No algebra gives the best layout here, so there are two fallbacks. The first keeps a plain order, which keeps vectors
wide, and searches for a swizzle that removes its bank conflicts. The second gives up vectors, and never has a conflict.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layoutalg.algebra.tables import scramble_all
from layoutalg.algebra.xor import floor_log2
from layoutalg.hardware import banks
from layoutalg.hardware.memory import BANK_BYTES, BANKS, LANES
from layoutalg.planning.movement.access import AddressTable, divide
from layoutalg.planning.movement.code import NOTHING, Code, Ints
from layoutalg.planning.movement.division import Batch

_LINE_BITS = floor_log2(BANKS * BANK_BYTES)  # the address bits within one line of all banks


def swizzled_orders(code: Code, shape: tuple[int, ...], writer: Ints, reader: Ints) -> Iterator[AddressTable]:
    """Row-major and column-major order, each under the XOR swizzle that a greedy search finds best."""
    numbers = np.arange(np.prod(shape))
    transposed = numbers.reshape(*shape[-2::-1], shape[-1]).transpose(*reversed(range(len(shape) - 1)), -1)
    has_two_orders = len(shape) > 2  # the last axis is that of an element's atoms
    for addresses in (numbers, transposed.reshape(-1)) if has_two_orders else (numbers,):
        plain = AddressTable("shared", "", addresses[None], conflict_cost=0)
        stores = divide(code, plain, plain.table(writer), plain.sizes(), loading=False).batches
        loads = divide(code, plain, plain.table(reader), plain.sizes(), loading=True).batches
        address_bits = (len(numbers) * code.atom_bits // 8).bit_length()
        xor = _best_swizzle(stores + loads, address_bits)
        start, within = np.divmod(addresses * code.atom_bits, 8)
        yield plain._replace(addresses=((scramble_all(start, xor) * 8 + within) // code.atom_bits)[None], xor=xor)


def _best_swizzle(batches: list[Batch], address_bits: int) -> tuple[int, ...]:
    """Each step XORs one bit of the line's number into one bank bit, whichever removes the most conflicts."""

    def conflicts(xor: list[int]) -> int:
        moved = ((np.where(b.addresses >= 0, scramble_all(b.addresses, xor), NOTHING), b.size) for b in batches)
        return sum(int(banks.extra_passes(table, size).sum()) for table, size in moved)

    lowest = floor_log2(max([BANK_BYTES, *(batch.size for batch in batches)]))  # so that vectors stay whole
    xor = [1 << bit for bit in range(address_bits)]
    remaining = conflicts(xor)
    while remaining:
        changes = [
            [image ^ (1 << bank_bit) if bit == line_bit else image for bit, image in enumerate(xor)]
            for line_bit in range(_LINE_BITS, address_bits)
            for bank_bit in range(lowest, _LINE_BITS)
        ]
        after = [conflicts(change) for change in changes]
        if min(after, default=remaining) >= remaining:
            break
        remaining, xor = min(after), changes[after.index(min(after))]
    return tuple(xor)


def coloured(code: Code, count: int, writer: Ints, reader: Ints) -> AddressTable:
    """A word for each atom, with banks from an edge colouring. It is slow, but there always is one.

    Each warp-wide store and each load is a vertex, and each atom an edge between its store and its load. No vertex
    has more than 32 edges, so by König's theorem 32 colours suffice.
    """
    vertices = []
    for atoms in (writer, reader):
        access = np.arange(atoms.shape[1]) * code.warps + np.arange(code.threads)[:, None] // LANES
        vertex = np.full(count + 1, NOTHING)
        vertex[atoms] = access
        vertices.append(vertex[:count])
    store_of, load_of = vertices
    moved = np.flatnonzero(load_of >= 0)
    stores = np.unique(store_of[moved], return_inverse=True)[1]
    addresses = np.zeros(count, np.int64)
    # Loads get negative numbers, to tell them from stores. Each store then fills one line of all banks.
    colours = _colour_edges(list(zip(stores.tolist(), (~load_of[moved]).tolist(), strict=True)))
    addresses[moved] = (stores * BANKS + colours) * code.per_word
    return AddressTable("shared", "", addresses[None])


def _colour_edges(edges: list[tuple[int, int]]) -> list[int]:
    """A bank for each edge of a bipartite graph, such that no vertex has one twice."""
    colours = [0] * len(edges)
    edge_at: dict[int, dict[int, int]] = {vertex: {} for edge in edges for vertex in edge}  # by colour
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
