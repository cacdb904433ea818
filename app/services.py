"""What routes depend on: the service's parts, and who is calling."""

import hashlib
import hmac
from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from modelkiln.contract.errors import ModelkilnError
from modelkiln.service.broker import Dispatcher
from modelkiln.service.database import open_database
from modelkiln.service.jobs import JobStore
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage
from modelkiln.service.workers import WorkerRegistry

_ANONYMOUS = "anonymous"
_bearer = HTTPBearer(auto_error=False, description="Needed only where the operator has set API keys.")


@dataclass(frozen=True)
class Services:
    settings: Settings
    jobs: JobStore
    workers: WorkerRegistry
    storage: Storage
    dispatcher: Dispatcher

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        engine = open_database(settings)
        jobs = JobStore(engine, resend_seconds=settings.lease_seconds)
        return cls(settings, jobs, WorkerRegistry(engine), Storage(settings), Dispatcher(settings))


async def _services(request: Request) -> Services:
    services: Services = request.state.services
    return services


Service = Annotated[Services, Depends(_services)]


async def _owner(service: Service, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> str:
    """Jobs belong to the digest of the key that made them, so the database holds no key."""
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
