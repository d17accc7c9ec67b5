"""`Layout` and its operations. Each returns a layout that satisfies its law, or raises `LayoutError`."""

from layoutalg.algebra.layout import Layout
from layoutalg.algebra.xor import swizzle_xor

__all__ = ["Layout", "swizzle_xor"]
