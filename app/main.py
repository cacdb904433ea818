"""Assembles the API. `uvicorn app.main:app` serves it with the settings in the environment."""

import asyncio
import gc
import signal
import sys
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline

import modelkiln
from app import problems
from app.caching import NoStoreMiddleware
from app.prefix import RootPathMiddleware
from app.routes import artifacts, events, jobs, metrics, page, synchronous, system
from app.watcher import Watcher
from modelkiln.service import logs
from modelkiln.service.parts import Parts
from modelkiln.service.settings import Settings

_SWITCH_SECONDS = 0.0005  # A query waits for the interpreter many times, behind the thread that parses an upload.

_settings = Settings()
logs.configure(_settings)


@asynccontextmanager
async def _lifespan(_app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    parts = Parts.connect(Settings())
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection would otherwise walk all that was imported, and stall every request.
    watcher = Watcher(parts.jobs)
    _close_when_signalled(watcher)
    polling = asyncio.create_task(watcher.run())
    yield {"parts": parts, "watcher": watcher, "open_bodies": Counter[str]()}
    polling.cancel()


def _close_when_signalled(watcher: Watcher) -> None:
    """End long polls and event streams soon after SIGINT or SIGTERM.

    uvicorn itself tells the application that it is stopping only once every request has ended.
    """
    for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():

        def handle(received: int, frame: FrameType | None, previous: Any = signal.getsignal(number)) -> None:  # noqa: B008
            watcher.close_soon()
            previous(received, frame)

        if callable(signal.getsignal(number)):
            signal.signal(number, handle)


app = FastAPIOffline(
    title="Modelkiln",
    version=modelkiln.__version__,
    summary="Upload a trained model; download an ONNX model or a TensorRT engine that was checked against it.",
    lifespan=_lifespan,
    redoc_url=None,
    swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    generate_unique_id_function=lambda route: route.name,
    responses=problems.RESPONSES,
)
problems.install(app)
for router in (jobs.router, synchronous.router, events.router, artifacts.router, system.router, metrics.router):
    app.include_router(router)
page.install(app)
if _settings.cors_origins:
    app.add_middleware(
        CORSMiddleware,
        allow_origins=[origin.rstrip("/") for origin in _settings.cors_origins],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Content-Disposition", "Content-Range", "ETag", "Location", "Retry-After"],
    )
app.add_middleware(NoStoreMiddleware)
app.add_middleware(RootPathMiddleware, prefix=_settings.root_path)
