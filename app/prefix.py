"""Serve under a path prefix, whether or not the proxy strips it."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """ASGI middleware that sets the root path, and puts it back on a path that the proxy has stripped."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._prefix and scope["type"] == "http":
            is_kept = f"{scope['path']}/".startswith(f"{self._prefix}/")
            scope.update(root_path=self._prefix, path=scope["path"] if is_kept else self._prefix + scope["path"])
        await self._app(scope, receive, send)
