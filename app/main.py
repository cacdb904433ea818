"""Assembles the API. `uvicorn app.main:app` serves it with the settings in the environment."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline

import modelkiln
from app import problems
from app.routes import artifacts, jobs, system, waiting
from app.services import Services
from modelkiln.service.settings import Settings


@asynccontextmanager
async def _lifespan(_app: FastAPI) -> AsyncIterator[dict[str, Services]]:
    yield {"services": Services.connect(Settings())}


app = FastAPIOffline(
    title="Modelkiln",
    version=modelkiln.__version__,
    summary="Upload a trained model; download an ONNX model that was checked against it.",
    lifespan=_lifespan,
    redoc_url=None,
    swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    generate_unique_id_function=lambda route: route.name,
    responses=problems.RESPONSES,
)
problems.install(app)
for router in (waiting.router, jobs.router, artifacts.router, system.router):
    app.include_router(router)


@app.get("/", include_in_schema=False)
async def home() -> RedirectResponse:
    return RedirectResponse("docs")
