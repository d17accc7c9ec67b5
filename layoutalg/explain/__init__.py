"""The cause of an error from layoutalg or from Mosaic GPU, whose limit it is, and code that works."""

from layoutalg.explain.lookup import explain, topics
from layoutalg.explain.model import Explanation

__all__ = ["Explanation", "explain", "topics"]
