"""Keep browsers and proxies from storing what belongs to one key."""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class NoStoreMiddleware:
    """ASGI middleware that marks every answer under /v1 as not to be stored. Back would show it to the next key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def marking(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Cache-Control"] = "no-store"
            await send(message)

        is_of_the_api = scope["type"] == "http" and scope["path"].removeprefix(scope["root_path"]).startswith("/v1/")
        await self._app(scope, receive, marking if is_of_the_api else send)
