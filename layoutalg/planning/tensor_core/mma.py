"""Covers an `Mma` with instructions.

M and K are cut into the windows that the data path and the kind dictate. N is cut as seldom as D, B and B's scales
allow. Checking builds the cover; expansion only lists it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

from layoutalg.algebra.digits import evaluate, merge, restrict, split
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules import mma as rules
from layoutalg.hardware.kinds import FOLD, DataPath, Kind, doubted_shape, widths
from layoutalg.hardware.memory import LANES, WORD_BITS, round_up
from layoutalg.hardware.memory import TMEM_LANE_STRIDE as LANE
from layoutalg.hardware.metadata import ATOM_GROUPS, metadata_in_tmem, sparsity_of
from layoutalg.hardware.targets import Target
from layoutalg.ir.operations import Mma
from layoutalg.planning.tensor_core import mma_fixes as fixes
from layoutalg.planning.tensor_core.forms import Form, form_of
from layoutalg.planning.tensor_core.operands import SharedOperand, TmemOperand, scale_rows
from layoutalg.planning.tensor_core.roles import extents_of, path_of
from layoutalg.planning.tensor_core.windows import axis_of, cut

_QUARTER = LANES * LANE
Fit = Callable[[int, int], object]  # from a start and a width, in one CTA's columns of B, to a place or None
Piece = tuple[int, list[Any]]  # a width, and each operand's place for it


class Cover(NamedTuple):
    """Every operand, cut. `widths` has each instruction's N, as the pair has it."""

    form: Form
    path: DataPath
    widths: list[int]
    shared: dict[str, SharedOperand]
    tmem: dict[str, TmemOperand]


def check_mma(op: Mma, target: Target) -> list[Problem]:
    """Every independent problem of `op`. With no error among them, `expand_mma` succeeds."""
    problems: list[Problem] = []
    cover(op, target, problems)
    return problems


def cover(op: Mma, target: Target, problems: list[Problem]) -> Cover | None:
    """Adds to `problems`. The cover is whole only if none of them is an error."""
    form = form_of(op, target, problems)
    if form is None:
        return None
    kind, sparse = form.kind, op.metadata is not None
    path, depth = path_of(op, kind), kind.depth()
    shared, tmem = {}, {}
    for role, tile in form.sound.items():
        if tile.storage.memory == "shared":
            shared[role] = SharedOperand(op, role, tile, kind, problems)
        else:
            tmem[role] = TmemOperand(op, role, tile, problems)
    a, b, d = shared.get("a"), shared.get("b"), tmem.get("d")
    legal = widths(kind.name, op.cta_group, b is not None and b.sound and b.form.mn_major)
    _check_extents(op, kind, path, legal[-1], target, problems)
    if d:
        _cut_accumulator(d, path)
    if a:
        a.cut_rows(path.height)
        a.cut_depth(depth)
        a.check_addresses()
    if b and b.sound:
        b.cut_depth(depth << sparse)
    inputs = [operand for operand in tmem.values() if operand is not d]
    for operand in inputs:
        _CUTS[operand.role](operand, form, path)
    chosen = _cut_n(op, kind, path, legal, d, b, tmem.get("b_scale"))
    if b:
        b.check_addresses()
    lanes = _accumulator_lanes(d, path) if d and d.sound else []
    if d and d.sound and len(d.rows) * len(chosen) > 1:
        _check_disjoint(d, [n >> path.folded for n in chosen])
    for operand in inputs:
        if operand.sound:
            operand.check_addresses(repeat((0,)) if operand.role.endswith("scale") else lanes or repeat((None,)))
    if inputs or sparse or kind.name == "i8":
        uncut = [n] if (n := op.d.shape[1]) % legal[-1] == 0 else []  # so that mending a layout adds no warning
        _warn(op, kind, path, chosen or uncut, problems)
    return Cover(form, path, chosen, shared, tmem)


def _check_extents(op: Mma, kind: Kind, path: DataPath, step: int, target: Target, problems: list[Problem]) -> None:
    sparse = op.metadata is not None
    extents, steps = extents_of(op), (path.height * op.cta_group, step, kind.depth(sparse))
    for at in range(3):
        if extents[at] % steps[at]:
            form = f"{'sparse ' * sparse}kind {kind.name}{' in a pair' * (op.cta_group == 2)}"
            if at == 1 and step > widths(kind.name, op.cta_group, False)[-1]:
                form += " with an N-major B"
            rule, message = rules.SHAPE, f"{'MNK'[at]}={extents[at]} must be a multiple of {steps[at]} for {form}"
            if at == 0 and extents[0] == 32 and op.cta_group == 1 and not kind.scales:
                rule, message = rules.WEIGHT_STATIONARY, f"{message}; only the weight-stationary form has M=32"
            elif (
                at == 2 and target.k96 and steps[2] == 64 and kind.slot_bits == 4 and extents[2] % 64 == 32 < extents[2]
            ):
                rule, message = rules.K96, f"{message}, unless it takes an instruction with K=96"
            problems.append(rule.problem(message, partial(fixes.resized, op, at, steps[at])))


def _cut_accumulator(d: TmemOperand, path: DataPath) -> None:
    if len(d.copies) > 1:
        return d.mislaid(f"{d.name} is held {len(d.copies)} times, and an MMA would write only one of the copies")
    why = ""
    if path.lanes != (0,):
        if _weight_stationary(d):
            return d.report(rules.WEIGHT_STATIONARY, f"{d.name} has data-path layout E, which folds N over the lanes")
        why = (
            f": M={path.height * d.op.cta_group}{', when sparse,' * (path.name == 'C')} takes 16 lanes of each quarter"
        )
    d.rows = d.cut(0, path.height, path.rows, "row", why)
    return None


def _weight_stationary(d: TmemOperand) -> bool:
    if d.op.cta_group == 2 or not d.sound or d.tile.shape[0] != 64:
        return False
    if cut(axis_of(d.tile, d.layout, 0), 64)[0][1] != ((64, LANE),):
        return False
    columns = restrict(*axis_of(d.tile, d.layout, 1))
    return columns is not None and columns[1][-1:] == ((2, FOLD),)


def _cut_a(a: TmemOperand, form: Form, path: DataPath) -> None:
    depth, bits = form.kind.depth(), form.kind.slot_bits
    a.echoes = (FOLD,) * path.folded
    a.rows = a.cut(0, path.height, path.rows, "row", f": A's rows are in the lanes of data path {path.name}")
    a.columns = a.cut(
        1, depth, ((depth, bits),), "column", f": kind {form.kind.name} needs packing={WORD_BITS // bits}"
    )


def _cut_metadata(metadata: TmemOperand, form: Form, path: DataPath) -> None:
    kind = form.kind
    sparsity = sparsity_of(next(iter(kind.operands)), kind.name)
    rows, groups, fields = metadata_in_tmem(sparsity, path.height, ATOM_GROUPS, path.height).digits
    count = kind.depth(sparse=True) // sparsity.group
    first = split(merge(groups), count)
    assert first is not None
    why = f": it is not formatted for {metadata.op.a.dtype} under kind {kind.name}, in blocks of {path.height} rows"
    field = metadata.cut(2, 2, fields, "field", why)
    metadata.rows = [row + field[0] for row in metadata.cut(0, path.height, merge(rows), "row", why)]
    metadata.columns = metadata.cut(1, count, first[0], "group", why)
    # The selector picks either column of an even pair, where an instruction reads only one.
    metadata.misaligned = WORD_BITS - 1 if sparsity.interleaved else 2 * WORD_BITS - 1


def _cut_scales(scales: TmemOperand, form: Form, path: DataPath) -> None:
    assert form.block is not None
    count = form.kind.depth() // form.block
    folded = path.folded and scales.role == "b_scale"
    scales.echoes = (_QUARTER,) if folded else (_QUARTER, 2 * _QUARTER, 3 * _QUARTER)
    scales.misaligned = WORD_BITS | 8 * count - 1  # the scale id picks the first byte
    if scales.role == "a_scale":
        scales.rows = scales.cut(0, path.height, scale_rows(path.height), "row")
    scales.columns = scales.cut(1, count, merge(((count, 8),)), "scale")


_CUTS = {"a": _cut_a, "metadata": _cut_metadata, "a_scale": _cut_scales, "b_scale": _cut_scales}


def _cut_n(
    op: Mma,
    kind: Kind,
    path: DataPath,
    legal: tuple[int, ...],
    d: TmemOperand | None,
    b: SharedOperand | None,
    scales: TmemOperand | None,
) -> list[int]:
    """Chooses the instructions' widths, and gives each of these operands its windows along N."""
    n, group = op.d.shape[1], op.cta_group
    if n % legal[-1]:
        return []
    fits: dict[SharedOperand | TmemOperand, Fit] = {}
    if d and d.sound:
        fits[d] = partial(d.fit, folded=path.folded)
    if b and b.sound and b.tile.shape[1] == n:
        fits[b] = b.fit
    if scales and scales.sound:
        fits[scales] = partial(_fit_scales, scales, path.folded)
    pieces = _in_equal_parts(fits.values(), n // group, legal, group)
    if not pieces:
        local = [width // group for width in legal]
        pieces = _search(list(fits.values()), n // group, local)
        if _reach(pieces) < n // group:
            _blame(fits, n // group, local, path)
            return []
    if len(pieces) > 1 and any(_doubt(op, kind, path, width * group) for width, _ in pieces):
        sure = [width // group for width in legal if not _doubt(op, kind, path, width)]
        safer = _search(list(fits.values()), n // group, sure)
        pieces = safer if _reach(safer) == n // group else pieces
    for at, operand in enumerate(fits):
        found = [places[at] for _, places in pieces]
        if operand is d:
            d.columns = found
        else:
            operand.rows = found
    return [width * group for width, _ in pieces]


def _fit_scales(scales: TmemOperand, folded: bool, start: int, width: int) -> int | None:
    """A later window must be as well aligned as the first, so N can be cut only at multiples of 64."""
    place = scales.fit(start, width, folded)
    if place is None or not start:
        return place
    step = place - evaluate(*axis_of(scales.tile, scales.layout, 0)[:2])
    return None if step % (2 * WORD_BITS) or abs(step) >= LANE // 2 else place


def _in_equal_parts(fits: Iterable[Fit], count: int, legal: tuple[int, ...], group: int) -> list[Piece]:
    """One window, or else two equal ones, if all `fits` take them. Most MMAs need no search."""
    for width in (count, count // 2):
        if width * group in legal:
            pieces = [(width, [fit(start, width) for fit in fits]) for start in range(0, count, width)]
            if None not in pieces[0][1] and None not in pieces[-1][1]:
                return pieces
    return []


def _search(fits: list[Fit], count: int, sizes: list[int]) -> list[Piece]:
    """Windows that all `fits` take, widest first, with their places: a cover of `count`, or else the longest."""
    best: list[Piece] = []
    stack, seen, furthest = [(0, best, iter(sizes))], {0}, 0
    while stack and furthest < count:
        start, pieces, untried = stack[-1]
        width = next((size for size in untried if start + size <= count and start + size not in seen), None)
        if width is None:
            stack.pop()
            continue
        places = []
        for fit in fits:
            if (place := fit(start, width)) is None:
                break
            places.append(place)
        else:
            seen.add(start + width)
            stack.append((start + width, [*pieces, (width, places)], iter(sizes)))
            if start + width > furthest:
                furthest, best = stack[-1][:2]
    return best


def _reach(pieces: list[Piece]) -> int:
    return sum(width for width, _ in pieces)


def _blame(fits: dict[SharedOperand | TmemOperand, Fit], count: int, sizes: list[int], path: DataPath) -> None:
    """Reports each operand that cannot be cut even on its own; or, if all can, that they disagree."""
    stuck = {operand: _reach(_search([fit], count, sizes)) for operand, fit in fits.items()}
    stuck = {operand: start for operand, start in stuck.items() if start < count}
    for operand, start in stuck.items():
        if isinstance(operand, SharedOperand):
            operand.refuse(start, sizes[-1])
        else:
            operand.refuse(start, sizes[-1], path.folded)
    if not stuck:
        *others, last = fits
        names = " and ".join(operand.name for operand in others)
        message = f"{last.name} cannot be cut along N at the places where {names} must be"
        mends = partial(fixes.moved, last.op, *(operand.role for operand in fits))
        last.problems.append(rules.NO_COMMON_SPLIT.problem(message, mends))


def _accumulator_lanes(d: TmemOperand, path: DataPath) -> list[set[int]]:
    """For each window of rows, the lanes in which its instructions start. None are returned if one is illegal."""
    lanes = []
    for row in d.rows:
        found = set()
        for column in d.columns or [evaluate(*axis_of(d.tile, d.layout, 1)[:2])]:
            address = d.layout.offset + row + column
            found.add(lane := address // LANE)
            if lane not in path.lanes:
                legal = " or ".join(map(str, path.lanes))
                d.report(
                    rules.LANE_OFFSET, f"{d.name} starts in lane {lane}, and data path {path.name} in lane {legal}"
                )
                return []
            if address & d.misaligned and d.sound:
                d.report_misaligned(address)
        lanes.append(found)
    return lanes


def _check_disjoint(d: TmemOperand, columns: list[int]) -> None:
    """Windows at lanes 0 and 16 share no lane, so two collide only where their ranges of addresses do."""
    windows = sorted((row + start, count) for row in d.rows for start, count in zip(d.columns, columns, strict=True))
    for (first, count), (second, _) in pairwise(windows):
        if second < first + count * WORD_BITS:
            column = (d.layout.offset + second) % LANE // WORD_BITS
            return d.mislaid(f"{d.name} overlaps itself: two of its instructions would write column {column}")
    return None


def _doubt(op: Mma, kind: Kind, path: DataPath, n: int) -> str | None:
    """Why an instruction of this N is not known to work, though the manual allows it."""
    if path.folded and kind.scales and n % 64:
        return f"no source places B's scales under data path B at N={n}, which is no multiple of 64"
    group, in_tmem = op.cta_group, op.a.storage.memory == "tmem"
    return doubted_shape(kind.name, group, path.height * group, n, op.metadata is not None, in_tmem)


def _warn(op: Mma, kind: Kind, path: DataPath, chosen: list[int], problems: list[Problem]) -> None:
    a, m = op.a.storage, path.height * op.cta_group
    if op.metadata is not None and path.height == 64:
        problems.append(
            rules.SHORT_METADATA.problem(f"sparse M={m} takes data path {path.name}, with 64 rows in a CTA")
        )
    if a.memory == "tmem" and a.element.bits < kind.slot_bits == 8:
        problems.append(rules.NARROW_IN_TMEM.problem(f"a is {op.a.dtype} in TMEM, a byte to each element"))
    for n in chosen:
        if doubt := _doubt(op, kind, path, n):
            step = 64 if path.folded and kind.scales else 16 * op.cta_group
            whole = op.d.shape[1] == round_up(op.d.shape[1], step)
            problems.append(rules.DOUBTED_SHAPE.problem(doubt, None if whole else partial(fixes.resized, op, 1, step)))
            return
