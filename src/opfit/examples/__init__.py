"""A tiny runnable model for each operator on a vendor's page: `opfit ops --examples`."""

from opfit.examples.writer import write_examples

__all__ = ["write_examples"]
