"""Structured sparsity: compressing operand A on the host, and its metadata in every memory."""

from layoutalg.sparse.tiles import metadata_tile

__all__ = ["metadata_tile"]
