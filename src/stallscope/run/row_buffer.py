"""Buffers the rows that any thread emits, until one thread drains them."""

import itertools

from stallscope.run.catalogue import TABLES
from stallscope.run.tables import Emit, Row


class RowBuffer:
    def __init__(self) -> None:
        self._rows: list[Row] = []
        # The list's own method, since it is called for every token.
        self.emit: Emit = self._rows.append

    def drain(self) -> dict[type[Row], list[Row]]:
        """The rows so far, in the order of `TABLES`."""
        rows = self._rows[:]
        del self._rows[: len(rows)]
        tables: dict[type[Row], list[Row]] = {table: [] for table in TABLES}
        for table, alike in itertools.groupby(rows, type):
            tables[table] += alike
        return {table: rows for table, rows in tables.items() if rows}
