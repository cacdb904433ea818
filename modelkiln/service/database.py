"""Connect to the database and bring its schema up to date."""

import json
import re
import sqlite3
import time
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import DBAPIError

from modelkiln.service.settings import Settings

_SQLITE_TIMEOUT_SECONDS = 30
_NETWORK_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 20_000}
_POSTGRESQL_DISK_FULL = "53100"
_MIGRATION_LOCK = 0x6B696C6E


def _url(settings: Settings) -> URL:
    if settings.database_url:
        return make_url(re.sub("^postgres:", "postgresql:", settings.database_url.get_secret_value()))
    return URL.create("sqlite", database=str(settings.folder(".") / "jobs.db"))


def sqlite_folder(settings: Settings) -> Path | None:
    url = _url(settings)
    return Path(url.database).resolve().parent if url.get_backend_name() == "sqlite" and url.database else None


def is_for_lack_of_room(error: DBAPIError) -> bool:
    """Whether a write failed on a full disk. SQLite reports some of those as plain faults of input and output."""
    if isinstance(error.orig, sqlite3.Error):
        return error.orig.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
    return getattr(error.orig, "sqlstate", None) == _POSTGRESQL_DISK_FULL


def _from_json(text: str | bytes) -> Any:
    """Read a JSON column. Earlier releases stored half of a surrogate pair, which no answer could then hold."""
    value = json.loads(text)
    if ("\\ud" if isinstance(text, str) else b"\\ud") in text:  # type: ignore[operator]
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def open_database(settings: Settings) -> Engine:
    url = _url(settings)
    if url.get_backend_name() == "sqlite":
        engine = create_engine(url, json_deserializer=_from_json, connect_args={"timeout": _SQLITE_TIMEOUT_SECONDS})
        event.listen(engine, "connect", _prepare_sqlite)
    else:
        engine = create_engine(
            url,
            json_deserializer=_from_json,
            pool_pre_ping=True,
            connect_args=_NETWORK_TIMEOUTS if url.get_backend_name() == "postgresql" else {},
        )
    _migrate(engine)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _record: Any) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    deadline = time.monotonic() + _SQLITE_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")  # Readers then never wait for a writer.
            return
        except sqlite3.OperationalError as error:
            # Two processes that open a new file together collide here, and SQLite does not wait by itself.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _migrate(engine: Engine) -> None:
    with engine.begin() as connection:
        # The API and the workers may start at the same moment.
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif engine.dialect.name == "postgresql":
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(config, "head")
