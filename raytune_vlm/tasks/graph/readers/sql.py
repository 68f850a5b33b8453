"""Cuts a database table into ranges of its key, which Ray Data's tasks then fetch."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.changes import changed
from raytune_vlm.data.tables import UNIT_RECORDS, field_name
from raytune_vlm.errors import UserError
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.graph.readers.sets import LazyUnit
from raytune_vlm.tasks.graph.settings import PASSWORD_VARIABLE, GraphSource
from raytune_vlm.tasks.sources import require_extra


@contextmanager
def _rows(source: GraphSource, bounds: tuple[Any, Any] | None = None) -> Iterator[tuple[str, Iterator[dict[str, Any]]]]:
    """The key's name, and the rows in its order. Names are quoted and values bound by SQLAlchemy."""
    require_extra("sql", "sqlalchemy", "reading a database")
    import sqlalchemy as sa

    password = os.environ.get(PASSWORD_VARIABLE)
    try:
        url = sa.make_url(source.path) if "://" in source.path else sa.URL.create("sqlite", database=source.path)
        if url.get_backend_name() == "sqlite" and not storage.exists(url.database or ""):  # it would be created
            raise UserError(f"there is no database file {url.database}")
        url = url.set(password=password) if password and url.username else url
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            schema, _, name = (source.table or "").rpartition(".")
            table = sa.Table(name, sa.MetaData(), schema=schema or None, autoload_with=connection)
            wanted = field_name(source.fields.get("id", "id"))
            keys = [column for column in table.columns if field_name(column.name) == wanted] or list(table.primary_key)
            if len(keys) != 1:
                raise UserError(f"{source.table} needs a unique column '{wanted}' to be read by; `fields` renames it")
            # SQLite holds any value in any column, and a declared BOOLEAN would turn the text 'false' into true.
            for column in table.columns if url.get_backend_name() == "sqlite" else ():
                column.type = sa.types.NullType()
            query = sa.select(table).where(*([keys[0].between(*bounds)] if bounds else [])).order_by(keys[0])
            found = connection.execution_options(yield_per=UNIT_RECORDS).execute(query)
            yield keys[0].name, map(dict, found.mappings())
    except sa.exc.NoSuchTableError:
        raise UserError(f"{source.path} has no table '{source.table}'") from None
    except (sa.exc.SQLAlchemyError, ImportError, ValueError) as error:
        reason = str(error).splitlines()[0]
        reason = reason.replace(password, "***") if password else reason
        raise UserError(f"cannot read {source.path}: {reason}") from None


def _fetch(source: GraphSource, bounds: tuple[Any, Any], first: int, digest: str) -> Iterator[tuple[int, Any]]:
    with _rows(source, bounds) as (_, rows):
        chunk = list(rows)
    if fingerprint(repr(chunk)) != digest:
        raise changed(str(source.table))
    return enumerate(chunk, first)


def table_units(source: GraphSource) -> Iterator[LazyUnit]:
    """The driver streams the rows once, as it does a JSONL file, to see which ranges have changed."""
    first, last = 1, None
    with _rows(source) as (key, rows):
        while chunk := list(itertools.islice(rows, UNIT_RECORDS)):
            for value in (row[key] for row in chunk):
                if value is None or value == last:
                    raise UserError(f"{source.table}: its key '{key}' must be unique and never null, but has {value!r}")
                last = value
            digest = fingerprint(repr(chunk))
            fetch = functools.partial(_fetch, source, (chunk[0][key], last), first, digest)
            yield LazyUnit(
                storage.join(source.path, source.table or ""), first, digest, records=fetch, count=len(chunk)
            )
            first += len(chunk)
