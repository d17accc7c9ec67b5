"""The `layoutalg` command."""

from layoutalg.cli.app import main

__all__ = ["main"]
