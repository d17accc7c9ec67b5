"""Problems, reports and errors, and the catalogue of rules behind them."""

from layoutalg.diagnostics.problems import Fix, LayoutError, Problem, Report, Rule, VerificationError
from layoutalg.diagnostics.rules import catalogue

__all__ = ["Fix", "LayoutError", "Problem", "Report", "Rule", "VerificationError", "catalogue"]
