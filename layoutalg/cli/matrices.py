"""Weights from NumPy's files. Nothing is unpickled, and a .npy file is mapped and not loaded."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import click
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from layoutalg.cli.files import quoted, reading
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.arguments import suggestion
from layoutalg.diagnostics.rules.cli import FILE, MATRIX
from layoutalg.hardware.bits import numpy_dtype
from layoutalg.hardware.dtypes import DType
from layoutalg.tiles.host import Piece, first_place, pieces

_AT_ONCE = 1 << 17
_PICKLED = "holds pickled Python objects, which are never loaded; save an array of numbers with np.save"

key_option = click.option("--key", metavar="NAME", help="Which array to take from a .npz file that holds several.")


def load_matrix(path: Path, key: str | None, element: DType, batched: bool = False) -> NDArray[Any]:
    """The finite real matrix in a .npy or .npz file. `element` names the type of bytes that were saved without one."""
    array, what = _load(path, key), quoted(path)
    if array.ndim < 2 or (array.ndim > 2 and not batched):
        raise MATRIX.error(f"{what} is {array.ndim}-D, of shape {array.shape}, and weights are 2-D")
    if array.size == 0:
        raise MATRIX.error(f"{what} is empty: its shape is {array.shape}")
    # np.save forgets the types that NumPy does not have. Only one of them takes two bytes.
    if array.dtype == "V2":
        array = array.view(ml_dtypes.bfloat16)
    elif array.dtype == "V1" and element.category == "float" and element.bits <= 8:
        array = array.view(numpy_dtype(element))
    elif array.dtype.kind not in "biuf":
        raise MATRIX.error(f"{what} holds {array.dtype}, not real numbers")
    require_finite(array, what)
    return array


def _load(path: Path, key: str | None) -> NDArray[Any]:
    with reading(path):
        if path.exists() and not path.is_file() and not path.is_dir():
            raise FILE.error(f"{quoted(path)} is a pipe or a device; save the array to a file first")
        with path.open("rb") as file:
            start = file.read(6)
        if start.startswith(b"\x80"):
            raise FILE.error(f"{quoted(path)} {_PICKLED}")
        if not start.startswith((b"\x93NUMPY", b"PK")):
            raise FILE.error(f"{quoted(path)} is {'not a .npy or .npz file' if start else 'an empty file'}")
        try:
            return _member(path, key) if start.startswith(b"PK") else _mapped(path, key)
        except LayoutError:
            raise
        except (ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, *_CORRUPT) as error:
            reason = " ".join(str(error).split())
            fault = _PICKLED if "object" in reason.lower() else f"is damaged or cut short ({reason[:120]})"
            raise FILE.error(f"{quoted(path)} {fault}") from error


_CORRUPT = (zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def _mapped(path: Path, key: str | None) -> NDArray[Any]:
    if key is not None:
        raise FILE.error(f"--key chooses from a .npz file, and {quoted(path)} is one array")
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _member(path: Path, key: str | None) -> NDArray[Any]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        members = archive.zip.namelist()
        names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
        if not names:
            pickled = any(name.endswith(".pkl") for name in members)
            raise FILE.error(f"{quoted(path)} {_PICKLED if pickled else 'is an archive with no array in it'}")
        listed = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
        if key is None and len(names) > 1:
            raise FILE.error(f"{quoted(path)} holds {len(names)} arrays; choose one with --key: {listed}")
        if key is not None and key not in names:
            raise FILE.error(f"{quoted(path)} has no array {key!r}{suggestion(key, names) or '.'} It has {listed}")
        return np.asarray(archive[names[0] if key is None else key])


def require_finite(array: NDArray[Any], what: str) -> None:
    if array.dtype.kind in "biu":
        return
    for piece in _in_memory_order(array):
        with np.errstate(invalid="ignore"):
            bad = ~np.isfinite(array[piece])
        if bad.any():
            place = first_place(bad, piece)
            raise MATRIX.error(f"{what} holds {'NaN' if np.isnan(array[place]) else 'an infinity'} at {place}")


def require_in_range(array: NDArray[Any], element: DType, what: str) -> None:
    """Refuses what rounding would make infinite, or would clip."""
    limits = (ml_dtypes.finfo if element.category == "float" else ml_dtypes.iinfo)(numpy_dtype(element))
    low, high = float(limits.min), float(limits.max)
    for piece in _in_memory_order(array):
        wide = _wide(array[piece])
        if (outside := (wide < low) | (wide > high)).any():
            place = first_place(outside, piece)
            raise MATRIX.error(
                f"{what} holds {array[place]} at {place}, and {element.name} runs from {low:g} to {high:g}"
            )


def converted(array: NDArray[Any], element: DType, shape: tuple[int, ...], what: str, rounding: bool) -> NDArray[Any]:
    """`array`, which is in range, as `element`s, with zeros up to `shape`."""
    result = np.zeros(shape, numpy_dtype(element))
    for piece in _in_memory_order(array):
        wide = _wide(array[piece])
        result[piece] = wide if element.category == "float" else np.rint(wide)
        if not rounding and (changed := _wide(result[piece]) != wide).any():
            place = first_place(changed, piece)
            raise MATRIX.error(
                f"{what} holds {array[place]} at {place}, which {element.name} cannot represent; "
                "--round rounds to the nearest"
            )
    return result


def _wide(array: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        return array.astype(np.float64)


def _in_memory_order(array: NDArray[Any]) -> list[Piece]:
    if array.flags.f_contiguous:
        return [piece[::-1] for piece in pieces(array.shape[::-1], _AT_ONCE)]
    return list(pieces(array.shape, _AT_ONCE))
