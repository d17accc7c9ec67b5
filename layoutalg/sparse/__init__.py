"""Structured sparsity: compressing operand A on the host, and its metadata in every memory."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports
from layoutalg.sparse.tiles import metadata_tile

if TYPE_CHECKING:
    from layoutalg.sparse.codes import normalize_metadata, validate_metadata
    from layoutalg.sparse.compression import compress, decompress, prune
    from layoutalg.sparse.formatting import format_metadata, unformat_metadata
    from layoutalg.sparse.packing import pack, unpack

__all__ = [
    "compress",
    "decompress",
    "format_metadata",
    "metadata_tile",
    "normalize_metadata",
    "pack",
    "prune",
    "unformat_metadata",
    "unpack",
    "validate_metadata",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.sparse.codes": "normalize_metadata validate_metadata",
        "layoutalg.sparse.compression": "compress decompress prune",
        "layoutalg.sparse.formatting": "format_metadata unformat_metadata",
        "layoutalg.sparse.packing": "pack unpack",
        "layoutalg.sparse.tiles": "metadata_tile",
    },
)
