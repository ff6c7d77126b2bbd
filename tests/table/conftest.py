"""Fixtures for the tests in this folder."""

from tests.table.helpers import table

__all__ = ["table"]
