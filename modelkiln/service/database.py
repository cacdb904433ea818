"""Connect to the database and bring its schema up to date."""

import re
import sqlite3
import time
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Engine, create_engine, event, make_url

from modelkiln.service.settings import Settings

_SQLITE_TIMEOUT_SECONDS = 30
_NETWORK_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 20_000}
_MIGRATION_LOCK = 0x6B696C6E


def open_database(settings: Settings) -> Engine:
    if settings.database_url:
        url = make_url(re.sub("^postgres:", "postgresql:", settings.database_url.get_secret_value()))
    else:
        url = URL.create("sqlite", database=str(settings.folder(".") / "jobs.db"))
    if url.get_backend_name() == "sqlite":
        engine = create_engine(url, connect_args={"timeout": _SQLITE_TIMEOUT_SECONDS})
        event.listen(engine, "connect", _prepare_sqlite)
    else:
        engine = create_engine(
            url, pool_pre_ping=True, connect_args=_NETWORK_TIMEOUTS if url.get_backend_name() == "postgresql" else {}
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
