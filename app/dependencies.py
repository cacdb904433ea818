"""FastAPI dependencies that the routes share: the service's parts, the job watcher and the caller's identity."""

import hashlib
import hmac
import re
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from app.watcher import Watcher
from modelkiln.contract.errors import ModelkilnError
from modelkiln.service.parts import Parts

_ANONYMOUS = "anonymous"
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")
_bearer = HTTPBearer(auto_error=False, description="Needed only where the operator has set API keys.")


async def _parts(request: Request) -> Parts:
    parts: Parts = request.state.parts
    return parts


async def _watcher(request: Request) -> Watcher:
    watcher: Watcher = request.state.watcher
    return watcher


Service = Annotated[Parts, Depends(_parts)]
JobWatcher = Annotated[Watcher, Depends(_watcher)]


async def _owner(
    request: Request, service: Service, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> str:
    """Authenticate the caller, and return the owner of its jobs.

    Jobs belong to the digest of the key that made them, so the database holds no key.
    """
    host, _ = request.scope.get("server") or ("", None)
    if _IP_ADDRESS.fullmatch(host) and not service.settings.may_listen_on(host):  # uvicorn was started by hand.
        hint = "Ask the operator to set MODELKILN_API_KEYS, or MODELKILN_ALLOW_ANONYMOUS=true."
        raise ModelkilnError("unauthorized", "This service has no API keys, so it answers only on loopback.", hint)
    if not service.settings.api_keys:
        return _ANONYMOUS
    owner = _digest(bearer.credentials if bearer else "")
    if not any(hmac.compare_digest(owner, _digest(key.get_secret_value())) for key in service.settings.api_keys):
        hint = "Send the header 'Authorization: Bearer KEY' with a key from this service's operator."
        raise ModelkilnError("unauthorized", "The API key is missing or not known.", hint)
    return owner


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


Owner = Annotated[str, Depends(_owner)]
