"""`layoutalg sparse`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from layoutalg import sparse as host
from layoutalg.cli import files, matrices, output
from layoutalg.diagnostics import Fix, LayoutError, Report
from layoutalg.diagnostics.rules.sparse import SPARSE_PATTERN, SPARSE_SHAPE
from layoutalg.hardware.bits import raw_dtype
from layoutalg.hardware.dtypes import DType, dtype_of
from layoutalg.hardware.memory import round_up
from layoutalg.hardware.metadata import ATOM_GROUPS, Sparsity, sparsity_of
from layoutalg.sparse.tiles import atom_rows_of, order_named

if TYPE_CHECKING:
    from numpy.typing import NDArray


@click.command()
@click.argument("weights", type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--out", type=click.Path(path_type=Path), metavar="FILE", help="[default: WEIGHTS.sparse.npz]")
@click.option("--dtype", default="bf16", show_default=True, metavar="TYPE", help="The type of the MMA's operand A.")
@click.option("--kind", metavar="KIND", help="The MMA's kind. Only e2m1 needs it, and is otherwise mxf4.")
@click.option("--prune", is_flag=True, help="Set the smaller half of each group to zero.")
@click.option("--round", "rounding", is_flag=True, help="Round values that TYPE cannot represent.")
@click.option("--pad", is_flag=True, help="Fill a ragged matrix with zeros, up to whole blocks of metadata.")
@click.option("--order", default="jax", show_default=True, metavar="jax|cutlass", help="The order of those blocks.")
@click.option("--atom-rows", default=128, show_default=True, metavar="64|128", help="The MMA's M in one CTA.")
@matrices.key_option
@output.json_option
def sparse(
    weights: Path,
    out: Path | None,
    dtype: str,
    kind: str | None,
    prune: bool,
    rounding: bool,
    pad: bool,
    order: str,
    atom_rows: int,
    key: str | None,
    as_json: bool,
) -> None:
    """Compress the (M, K) matrix in WEIGHTS, a .npy or .npz file, and format its metadata for tcgen05.

    The output is one .npz file, written whole or not at all. Its `values` and `metadata` are the bytes that a
    kernel reads. No value changes unless --prune or --round allows it.

    \b
    Examples:
      layoutalg sparse pruned.npy
      layoutalg sparse dense.npy --prune --round --pad -o layer0.npz
      layoutalg sparse model.npz --key up_proj --dtype e2m1 --order cutlass
    """
    element, sparsity = dtype_of(dtype), sparsity_of(dtype, kind)
    order, atom_rows, what = order_named(order), atom_rows_of(atom_rows), files.quoted(weights)
    loaded = matrices.load_matrix(weights, key, element, batched=True)
    given = loaded.array
    out = weights.with_suffix(".sparse.npz") if out is None else out
    files.protect_inputs(out, weights)
    if not as_json:  # at once, since a refusal below may follow from how the file was read
        output.say_problems(loaded.report, err=True)
    shape = _whole_blocks(given.shape, sparsity, atom_rows, pad)
    matrices.require_in_range(given, element, what)
    dense = matrices.converted(given, element, shape, what, rounding)
    rounded = matrices.check_rounding(given, element, what) if rounding else Report()
    nonzeros = np.count_nonzero(dense)
    if prune:
        dense = host.prune(dense, element, kind=kind)
    values, meta = _compressed(dense, element, kind)
    tiled = host.format_metadata(meta, element, kind=kind, order=order, atom_rows=atom_rows)
    arrays = {"values": _storable(values, element), "metadata": host.pack(tiled)}
    facts: dict[str, Any] = {
        "shape": given.shape,
        "dtype": element.name,
        "sparsity": sparsity.name,
        "order": order,
        "atom_rows": atom_rows,
    }
    with files.writing(out) as file:
        np.savez(file, **arrays, **facts)  # type: ignore[arg-type]
    dropped = int(nonzeros - np.count_nonzero(values))
    if as_json:
        stored = {name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in arrays.items()}
        read = {"read_as": given.dtype.name, "assumed": loaded.assumed, "padded_shape": shape, "pruned": dropped}
        report = output.report_data(Report(loaded.report.problems + rounded.problems))
        output.say_json({**report, "file": str(out), **facts, **read, **stored})
        return
    output.say_problems(rounded, err=True)
    output.say_row("read", f"{given.shape} {loaded.type_name}" + f", padded to {shape}" * (shape != given.shape))
    if prune:
        output.say_row("pruned", f"{dropped} of {nonzeros} non-zeros")
    output.say_row("values", f"{values.shape} {element.name}, {sparsity.name}, stored as {arrays['values'].dtype}")
    output.say_row("metadata", f"{arrays['metadata'].shape} uint8, four fields a byte, blocks in {order} order")
    output.say_row("wrote", str(out))


def _whole_blocks(shape: tuple[int, ...], sparsity: Sparsity, atom_rows: int, pad: bool) -> tuple[int, ...]:
    width = ATOM_GROUPS * sparsity.group
    whole = (*shape[:-2], round_up(shape[-2], atom_rows), round_up(shape[-1], width))
    if whole != shape and not pad:
        raise SPARSE_SHAPE.error(f"{shape} is not whole blocks of {(atom_rows, width)}; --pad fills it up to {whole}")
    return whole


def _compressed(dense: NDArray[Any], element: DType, kind: str | None) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    try:
        return host.compress(dense, element, kind=kind)
    except LayoutError as error:
        fix = Fix("add --prune, which drops each group's smaller values", None)
        raise SPARSE_PATTERN.error(error.report.problems[0].message, lambda: [fix]) from None


def _storable(values: NDArray[Any], element: DType) -> NDArray[Any]:
    """NumPy's files cannot name the types that NumPy lacks, so those are saved as their bits."""
    if element.bits < 8:
        return host.pack(values, element)
    return values if values.dtype.type.__module__ == "numpy" else values.view(raw_dtype(element))
