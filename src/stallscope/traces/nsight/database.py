"""An SQLite export, whose tables and columns depend on the version and on what was traced."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from stallscope.errors import InputError
from stallscope.traces.source import Source

_BLOCK_ROWS = 8192


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.text_factory = lambda text: text.decode(errors="replace")
        self._connection = connection
        listed = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in listed}

    def columns(self, table: str) -> set[str]:
        if table not in self.tables:
            return set()
        return {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}

    def first_of(self, table: str, *columns: str) -> str:
        """SQL for the first of these columns that exists and has a value."""
        present = [f'"{column}"' for column in columns if column in self.columns(table)]
        return f"COALESCE({', '.join([*present, 'NULL', 'NULL'])})"

    def number(self, table: str, column: str, default: int) -> str:
        return f"COALESCE(CAST({self.first_of(table, column)} AS INTEGER), {default})"

    def blocks(self, table: str, values: list[str], where: str = "1") -> Iterator[list[Any]]:
        if table in self.tables:
            rows = self._connection.execute(
                f"SELECT {', '.join(values)} FROM {table} WHERE {where}"
            )
            yield from iter(lambda: rows.fetchmany(_BLOCK_ROWS), [])

    def count(self, table: str) -> int:
        return int(next(iter(self.rows(table, ["COUNT(*)"])), [0])[0])

    def rows(self, table: str, values: list[str]) -> list[Any]:
        """Only the first block of rows, so it is for short tables."""
        return next(self.blocks(table, values), [])

    def text(self, value: int | str) -> str:
        """Most texts are given as their number in `StringIds`."""
        if not isinstance(value, int):
            return str(value)
        found = self._connection.execute("SELECT value FROM StringIds WHERE id = ?", [value])
        return str(next(found, [None])[0] or "unknown")


@contextmanager
def open_database(source: Source, scratch: Path) -> Iterator[Database]:
    with ExitStack() as stack:
        path = source.path
        if source.compressed:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)), "unpacked")
            with path.open("wb") as file:
                file.writelines(source.blocks())
        # `immutable` keeps SQLite from putting a journal or a lock beside the user's file.
        address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        try:
            yield Database(stack.enter_context(closing(sqlite3.connect(address, uri=True))))
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise InputError(
                f"{source.path} is cut off or damaged ({error}); copy it again, or export it "
                "again with `nsys export --type sqlite FILE.nsys-rep`"
            ) from error
