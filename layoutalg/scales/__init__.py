"""Block scale factors for MXFP8, MXFP4 and NVFP4, on the host and in every memory."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports
from layoutalg.scales.tiles import scale_tile

if TYPE_CHECKING:
    from layoutalg.scales.formatting import format_scales, unformat_scales
    from layoutalg.scales.quantization import dequantize, quantize

__all__ = ["dequantize", "format_scales", "quantize", "scale_tile", "unformat_scales"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.scales.formatting": "format_scales unformat_scales",
        "layoutalg.scales.quantization": "dequantize quantize",
        "layoutalg.scales.tiles": "scale_tile",
    },
)
