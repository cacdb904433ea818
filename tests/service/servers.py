"""Real PostgreSQL and S3 servers, on loopback."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from unittest import mock

import psycopg

from tests.service.harness import eventually, free_port, running

S3_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "testsecret"}


@dataclass
class Postgres:
    port: int

    def execute(self, statement):
        with psycopg.connect(f"postgresql://modelkiln@127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            return connection.execute(statement).rowcount

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return f"postgresql://modelkiln@127.0.0.1:{self.port}/{name}"

    def drop_connections(self):
        return self.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname LIKE 'test_%'")


@contextlib.contextmanager
def postgres(programs):
    as_user = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if as_user:
            shutil.chown(folder, **as_user)
        server = Postgres(free_port())
        setup = [
            programs / "initdb",
            "-D",
            "data",
            "-U",
            "modelkiln",
            "--auth=trust",
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
        ]
        subprocess.run(setup, cwd=folder, check=True, capture_output=True, **as_user)
        start = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(server.port), "-k", folder]
        with subprocess.Popen(start, cwd=folder, stderr=subprocess.DEVNULL, **as_user) as process:
            try:
                is_ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(server.port)]
                eventually(lambda: subprocess.run(is_ready).returncode == 0)
                yield server
            finally:
                process.send_signal(3)  # An immediate shutdown.


@contextlib.contextmanager
def s3(weed, curl, folder, *buckets):
    """While it runs, the environment has its address and keys."""
    ports = {
        name: free_port()
        for part in ("master", "volume", "filer", "s3")
        for name in (f"{part}.port", f"{part}.port.grpc")
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    settings = S3_KEYS | {"AWS_ENDPOINT": endpoint, "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}
    flags = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-volume.max=0",
        "-s3",
        "-s3.port.iceberg=0",
    ]
    flags += ["-master.volumeSizeLimitMB=1024", f"-dir={folder}", *(f"-{name}={port}" for name, port in ports.items())]
    with mock.patch.dict(os.environ, settings), running(weed, "server", *flags, cwd=folder, output=subprocess.DEVNULL):
        signed = [
            curl,
            "-sf",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            ":".join(S3_KEYS.values()),
            "-X",
            "PUT",
        ]
        for bucket in buckets:
            eventually(lambda: subprocess.run([*signed, f"{endpoint}/{bucket}"], capture_output=True).returncode == 0)  # noqa: B023
        yield
