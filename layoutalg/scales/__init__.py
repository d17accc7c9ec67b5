"""Block scale factors for MXFP8, MXFP4 and NVFP4, on the host and in every memory."""

from layoutalg.scales.tiles import scale_tile

__all__ = ["scale_tile"]
