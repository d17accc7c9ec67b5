"""What NumPy does to an array, done to its layout.

The array's axes are a buffer's inputs and a fragment's outputs. So an operation acts on the outputs if they, and not
the inputs, are named `d0`, `d1`, ...; otherwise on the inputs. `side=` overrides that. Axes with those names are
numbered afresh in the result, and axes with other names keep them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from types import EllipsisType
from typing import Any, Literal, TypeAlias

from layoutalg.algebra.composition_general import compose_general, output_bounds
from layoutalg.algebra.digits import Digits, merge, places_of, restrict
from layoutalg.algebra.layout import (
    OFFSET,
    Layout,
    Shape,
    axis_names,
    has_own_nesting,
    is_sequence,
    mode_names,
    modes_of,
    output_places,
    require_layout,
    trusted,
    with_inputs,
    with_mode,
    with_nesting,
    with_outputs,
)
from layoutalg.algebra.linear import from_matrix, matrix
from layoutalg.algebra.nesting import Mode, extents, paired
from layoutalg.diagnostics.arguments import choose, flag, integer, integers, shown, suggestion
from layoutalg.diagnostics.rules.algebra import AXES, COORDINATE
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT

Axis = int | str
Side = Literal["inputs", "outputs"] | None
Index: TypeAlias = "int | slice | EllipsisType | Sequence[Index] | None"


def transpose(a: Layout, order: Sequence[Axis] | None = None, *, side: Side = None) -> Layout:
    """The layout of the transposed array, whose axis `k` is a's axis `order[k]`. By default the axes are reversed.

    >>> transpose(Layout.from_cute("(4,8):(8,1)")).to_cute()
    '(8,4):(1,8)'
    """
    on_outputs = _acts_on_outputs(a, side)
    names = a.outputs if on_outputs else a.inputs
    chosen = list(range(len(names)))[::-1] if order is None else positions(order, names)
    if len(chosen) != len(names):
        raise AXES.error(f"the order {order!r} must name each of the axes {names}")
    if on_outputs:
        shape = output_shape(a)
        return _rearrange_outputs(a, chosen, [shape[at] for at in chosen], _kept(names, chosen))
    return _nested_as(with_inputs(a, tuple(a.digits[at] for at in chosen), _kept(names, chosen)), a, chosen)


def reshape(a: Layout, shape: Shape, *, side: Side = None) -> Layout:
    """The layout of the reshaped array, in NumPy's row-major order. One extent may be -1; a mapping names the axes.

    >>> reshape(Layout.from_cute("(4,6):(8,1)"), (2, 2, -1)).to_cute()
    '(2,2,6):(16,8,1)'
    """
    on_outputs = _acts_on_outputs(a, side)
    old = output_shape(a) if on_outputs else a.shape
    names, new = named_shape(shape, -1)
    if new.count(-1) == 1 and 0 not in new:
        new = tuple(prod(old) // -prod(new) if extent == -1 else extent for extent in new)
    if prod(new) != prod(old) or min(new, default=1) < 1:
        raise AXES.error(f"an array of shape {old} has {prod(old)} elements, and cannot take the shape {shape!r}")
    if on_outputs:
        return with_outputs(a, names or mode_names(1), new[1:])
    index = trusted(names, tuple(((n, place),) for n, place in zip(new, output_places(new[1:]), strict=False)))
    return compose_general(with_inputs(a, a.digits[::-1]), index, False, f"the array reshaped to {new}")


def slice_layout(a: Layout, index: Index | Mapping[str, Index]) -> Layout:
    """The layout of part of a's inputs: `r.grid()` is `a.grid()[index]`. A mapping picks inputs by name.

    An integer removes its input. A slice may have a step, but must be in range and not empty. As in CuTe, None
    keeps a whole mode, and an index may be nested as its mode is; each part that is kept becomes an input.

    >>> slice_layout(Layout.from_cute("((4,4),8):((1,32),4)"), (slice(4, 12), 3)).to_cute()
    'Sw<0,0,0> o 44 o ((4,2)):((1,32))'
    """
    require_layout(a)
    picks = _picks(a, index)
    if any(isinstance(pick, tuple | list) for pick in picks):
        pairs = [pair for mode, pick in zip(modes_of(a), picks, strict=True) for pair in _opened(mode, pick)]
        return slice_layout(with_mode(a, [mode for mode, _ in pairs]), [pick for _, pick in pairs])
    in_brackets = any(pick is None for pick in picks)
    picks = [slice(None) if pick is None else pick for pick in picks]
    kept = [at for at, pick in enumerate(picks) if isinstance(pick, slice)]
    return _nested_as(_sliced(a, picks, kept), a, kept, in_brackets)


def _opened(mode: Mode, pick: Any) -> list[tuple[Mode, Any]]:
    """The modes at which a nested index stops, each with its own index."""
    if not isinstance(pick, tuple | list):
        return [(mode, pick)]
    return [pair for member, entry in paired(mode, pick) for pair in _opened(member, entry)]


def _nested_as(result: Layout, a: Layout, sources: Sequence[int], in_brackets: bool = False) -> Layout:
    """Input `k` of `result` takes the nesting of a's input `sources[k]`, if that has the same extent."""
    if not has_own_nesting(a) and len(sources) != 1:
        return result
    modes = modes_of(a)
    pairs = zip(sources, result.shape, strict=True)
    nesting = tuple(extents(modes[at]) if a.shape[at] == extent else extent for at, extent in pairs)
    is_bare = len(nesting) == 1 and isinstance(nesting[0], int) and not in_brackets
    return with_nesting(result, nesting[0] if is_bare else nesting)


def _sliced(a: Layout, picks: list[Any], kept: list[int]) -> Layout:
    spans = [_span(pick, name, extent) for pick, name, extent in zip(picks, a.inputs, a.shape, strict=True)]
    names = _kept(a.inputs, kept)
    pairs = zip(a.digits, spans, strict=True)
    windows = [
        found for digits, (start, count, step) in pairs if step == 1 and (found := restrict(digits, start, count))
    ]
    if len(windows) == len(spans):
        offset = a.offset + sum(base for base, _ in windows)
        return trusted(names, tuple(windows[at][1] for at in kept), a.outputs, a.radices, offset, a.xor)
    places = places_of(a.shape)
    digits = tuple(((spans[at][1], spans[at][2] * places[at]),) for at in kept)
    first = sum(span[0] * place for span, place in zip(spans, places, strict=False))
    return compose_general(a, trusted(names, digits, offset=first), False, "the slice")


def reduce(
    a: Layout, axes: Axis | Sequence[Axis], *, keepdims: bool = False, compact: Axis | None = None, side: Side = None
) -> Layout:
    """The layout of the array reduced over `axes`.

    A buffer keeps the place of the first element of each reduced line. In a fragment, each point that held part of a
    line holds its result, so the layout becomes replicated; `compact` names an input, such as `"slot"`, from which
    replicated digits are then dropped.

    >>> rows = Layout({"slot": [(4, 1)], "lane": [(8, 4)]}, ("d0", "d1"), (8,))
    >>> reduce(rows, 1, compact="slot")
    Layout({'slot': [], 'lane': [(2, 0), (4, 1)]}, outputs=('d0',))
    """
    on_outputs = _acts_on_outputs(a, side)
    names = a.outputs if on_outputs else a.inputs
    gone = positions(axes if is_sequence(axes) else (axes,), names)
    keepdims = flag(keepdims, "keepdims")
    kept = [at for at in range(len(names)) if keepdims or at not in gone]
    if on_outputs:
        shape = output_shape(a)
        sources = [None if at in gone else at for at in kept]
        result = _rearrange_outputs(a, sources, [1 if at in gone else shape[at] for at in kept], _kept(names, kept))
    else:
        result = with_inputs(a, tuple(() if at in gone else a.digits[at] for at in kept), _kept(names, kept))
        result = _nested_as(result, a, kept)
    return result if compact is None else _without_replication(result, positions((compact,), result.inputs)[0])


def broadcast(
    a: Layout, shape: Shape, axes: Sequence[Axis] | None = None, *, into: Axis = 0, side: Side = None
) -> Layout:
    """The layout of the array broadcast to `shape`. a's axis `k` becomes `axes[k]`; by default they are the last.

    A buffer's new elements share the place of their source. In a fragment, whoever held an element holds its copies
    too, in new slowest digits of the input `into`.

    >>> broadcast(Layout.from_cute("8:1"), (4, 8)).to_cute()
    '(4,8):(0,1)'
    """
    on_outputs = _acts_on_outputs(a, side)
    old = output_shape(a) if on_outputs else a.shape
    names, new = named_shape(shape, 1)
    homes = list(range(max(len(new) - len(old), 0), len(new))) if axes is None else positions(axes, names)
    if len(homes) != len(old) or any(extent not in (1, new[at]) for extent, at in zip(old, homes, strict=True)):
        along = "" if axes is None else f" along {axes!r}"
        raise AXES.error(f"an array of shape {old} cannot be broadcast to {new}{along}")
    source = {at: own for own, at in enumerate(homes) if old[own] == new[at]}
    if not on_outputs:
        digits = tuple(a.digits[source[at]] if at in source else ((n, 0),) for at, n in enumerate(new))
        return with_inputs(a, digits, names)
    copies = [at for at in reversed(range(len(new))) if at not in source]
    wider = _with_copies(a, old, positions((into,), a.inputs)[0], [new[at] for at in copies])
    sources = [
        len(copies) + source[at] if at in source else len(copies) - 1 - copies.index(at) for at in range(len(new))
    ]
    return _rearrange_outputs(wider, sources, new, names)


def output_shape(a: Layout) -> tuple[int, ...]:
    """The shape of the array whose indices are a's values."""
    low, high = output_bounds(a, 0)
    if low < 0:
        raise AXES.error(f"output {a.outputs[0]!r} goes down to {low}, so it is not the axis of an array")
    return (high + 1, *a.radices)


def positions(axes: Any, names: tuple[str, ...]) -> list[int]:
    """Where each of `axes`, given by name or by position, is among `names`."""
    if not is_sequence(axes):
        raise BAD_ARGUMENT.error(f"the axes must be a sequence of names or positions, not {shown(axes)}")
    found: list[int] = []
    for axis in axes:
        if isinstance(axis, str):
            if axis not in names:
                raise AXES.error(f"there is no axis {axis!r} among {names}{suggestion(axis, names)}")
            at = names.index(axis)
        elif not -len(names) <= (at := integer(axis, "an axis that is not a name")) < len(names):
            raise AXES.error(f"there is no axis {at} among the {len(names)} axes {names}")
        if at % len(names) in found:
            raise AXES.error(f"axis {names[at]!r} is named twice in {tuple(axes)}")
        found.append(at % len(names))
    return found


def named_shape(shape: Any, minimum: int) -> tuple[tuple[str, ...], tuple[int, ...]]:
    if isinstance(shape, Mapping):
        return axis_names(tuple(shape), "axes"), integers(shape.values(), "the shape", minimum)
    is_number = hasattr(shape, "__index__") and not getattr(shape, "ndim", 0)
    extents = integers((shape,) if is_number else shape, "the shape", minimum)
    return mode_names(len(extents)), extents


def shape_of_outputs(outputs: tuple[str, ...], shape: Any) -> tuple[int, ...]:
    """One extent for each output. A mapping gives them by name, in any order."""
    names, extents = named_shape(shape, 1)
    if len(extents) != len(outputs) or (isinstance(shape, Mapping) and set(names) != set(outputs)):
        raise AXES.error(f"the shape {shape!r} must have an extent for each of the outputs {outputs}")
    return tuple(extents[names.index(name)] for name in outputs) if isinstance(shape, Mapping) else extents


def _acts_on_outputs(a: Layout, side: Side) -> bool:
    require_layout(a)
    if side is not None:
        return choose(side, {"inputs": False, "outputs": True}, "side")
    return a.outputs == mode_names(len(a.outputs)) and a.inputs != mode_names(len(a.inputs))


def _kept(names: tuple[str, ...], chosen: Sequence[int]) -> tuple[str, ...]:
    return mode_names(len(chosen)) if names == mode_names(len(names)) else tuple(names[at] for at in chosen)


def _rearrange_outputs(
    a: Layout, sources: Sequence[int | None], shape: Sequence[int], names: tuple[str, ...]
) -> Layout:
    """The layout whose output `k` is a's output `sources[k]`, or 0."""
    radices = tuple(shape[1:])
    place_of = dict(zip(sources, output_places(radices), strict=False))
    digits = tuple(((extent, place_of.get(at, 0)),) for at, extent in enumerate(output_shape(a)))
    return compose_general(
        trusted(a.outputs, digits, names or mode_names(1), radices), a, False, "the rearranged array"
    )


def _with_copies(a: Layout, shape: tuple[int, ...], into: int, extents: list[int]) -> Layout:
    """`a` with a new slowest digit of input `into`, and a new first output that follows it, for each extent."""
    outputs = mode_names(len(extents) + len(shape))
    radices = (*extents[::-1], *shape)[1:]
    # The new digits sit above everything that the swizzle touches, and the composition brings them back down.
    gap = prod(shape) << max(len(a.xor), max(a.xor, default=0).bit_length())
    new = tuple((extent, gap * place) for extent, place in zip(extents, places_of(extents), strict=False))
    digits = tuple(own + new if at == into else own for at, own in enumerate(a.digits))
    spread = trusted(a.inputs, digits, OFFSET, (), a.offset, a.xor)
    close_up = ((prod(shape), 1), (gap // prod(shape), 0), (prod(extents), prod(shape)))
    return compose_general(trusted(OFFSET, (close_up,), outputs, radices), spread, False, "the broadcast array")


def _without_replication(a: Layout, at: int) -> Layout:
    if a.xor and (found := matrix(a)):
        a = from_matrix(found, a.inputs, a.shape, a.outputs, a.radices)
    moving: Digits = merge(digit for digit in a.digits[at] if digit[1])
    return with_inputs(a, (*a.digits[:at], moving, *a.digits[at + 1 :]), a.inputs)


def _picks(a: Layout, index: Any) -> list[Any]:
    """One index for each input."""
    if isinstance(index, Mapping):
        given = dict(zip(positions(tuple(index), a.inputs), index.values(), strict=True))
    else:
        picks = list(index) if isinstance(index, tuple | list) else [index]
        if (at := next((at for at, pick in enumerate(picks) if pick is ...), None)) is not None:
            picks[at : at + 1] = [slice(None)] * (len(a.inputs) + 1 - len(picks))
        given = dict(enumerate(picks))
    if len(given) > len(a.inputs):
        raise AXES.error(f"there are {len(given)} indices for the {len(a.inputs)} inputs {a.inputs}")
    return [given.get(at, slice(None)) for at in range(len(a.inputs))]


def _span(pick: Any, name: str, extent: int) -> tuple[int, int, int]:
    """The start, the count and the step."""
    if not isinstance(pick, slice):
        at = integer(pick, f"an index into {name!r} that is not a slice")
        if not -extent <= at < extent:
            raise COORDINATE.error(f"{name}={at} is outside an input of extent {extent}")
        return at % extent, 1, 1
    ends = [
        None if end is None else integer(end, f"a bound of the slice of {name!r}") for end in (pick.start, pick.stop)
    ]
    step = 1 if pick.step is None else integer(pick.step, f"the step of the slice of {name!r}")
    spelt = ":".join("" if end is None else str(end) for end in (*ends, *([step] if step != 1 else [])))
    if not step or any(end is not None and abs(end) > extent for end in ends):
        raise COORDINATE.error(f"{spelt} is not a slice of input {name!r}, of extent {extent}")
    start, stop, _ = slice(ends[0], ends[1], step).indices(extent)
    count = -((start - stop) // step)
    if count < 1:
        raise COORDINATE.error(f"the slice {spelt} of input {name!r} is empty")
    return start, count, step
