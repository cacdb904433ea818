"""The web page, with the example model and Netron's own files."""

import re
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles

from modelkiln.examples import EXAMPLE

_STATIC = Path(__file__).parents[1] / "static"
_NETRON = Path(str(distribution("netron").locate_file("netron")))
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' blob: data:; script-src 'self'; object-src 'none'; frame-ancestors 'self'"
)

router = APIRouter(include_in_schema=False)


def install(app: FastAPI) -> None:
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.mount("/netron", StaticFiles(directory=_NETRON))


@router.get("/")
async def home() -> FileResponse:
    return FileResponse(
        _STATIC / "index.html",
        headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"},
    )


@router.get(f"/examples/{EXAMPLE.name}")
async def example() -> FileResponse:
    return FileResponse(EXAMPLE, filename=EXAMPLE.name)


@router.get("/netron/index.html")
def netron(request: Request) -> HTMLResponse:
    """Serve Netron's page, changed so that it contacts no other host and does not expire.

    Netron asks other hosts where its user is and sends them usage figures, unless it has consent on record and takes
    itself for a development copy. With a release date, it also stops working half a year later.
    """
    page = (_NETRON / "index.html").read_text(encoding="utf-8")
    page = re.sub(r'<meta name="date"[^>]*>', "", re.sub(r'(<meta name="version" content=")[^"]*', r"\g<1>0.0.0", page))
    answer = HTMLResponse(
        page, headers={"Content-Security-Policy": f"{_CONTENT_SECURITY_POLICY}; style-src 'self' 'unsafe-inline'"}
    )
    answer.set_cookie("consent", "0", path=f"{request.scope['root_path']}/netron")
    return answer
