"""Subspaces of bit vectors under XOR."""

from __future__ import annotations

from collections.abc import Iterable


class Span:
    """The span of some vectors. `basis` keeps those that were independent, in the order they came."""

    __slots__ = ("_pivots", "basis")

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        self._pivots: dict[int, tuple[int, int]] = {}
        for vector in vectors:
            self.add(vector)

    def _reduce(self, vector: int) -> tuple[int, int]:
        used = 0
        while pivot := self._pivots.get(vector.bit_length()):
            vector ^= pivot[0]
            used ^= pivot[1]
        return vector, used

    def add(self, vector: int) -> bool:
        """Whether `vector` was new."""
        rest, used = self._reduce(vector)
        if rest:
            self._pivots[rest.bit_length()] = rest, used | 1 << len(self.basis)
            self.basis.append(vector)
        return bool(rest)

    def coordinates(self, vector: int) -> int:
        """The members of `basis` whose XOR is `vector`, as a bit for each."""
        return self._reduce(vector)[1]

    def __contains__(self, vector: int) -> bool:
        return not self._reduce(vector)[0]

    def __len__(self) -> int:
        return len(self.basis)


def independent(vectors: Iterable[int]) -> list[int]:
    """The basis that a `Span` of `vectors` has. For many vectors of a small space, listing the space is quicker."""
    basis, members = [], {0}
    for vector in vectors:
        if vector not in members:
            basis.append(vector)
            members.update([vector ^ member for member in members])
    return basis
