"""The `MODELKILN_*` environment variables."""

import base64
import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, IPvAnyNetwork, PositiveFloat, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from modelkiln.contract.memory import default_job_memory
from modelkiln.contract.steps import StepLimits

Work = Literal["cpu", "check", "gpu"]

_STEP_DEFAULTS = StepLimits()
_SHORTEST_SECRET_BYTES = 24


def _split(entries: Any) -> Any:
    return [entry.strip() for entry in entries.split(",") if entry.strip()] if isinstance(entries, str) else entries


_COMMA_SEPARATED = BeforeValidator(_split)


class Settings(BaseSettings):
    """The configuration of the API and the workers, read from `MODELKILN_*` environment variables."""

    model_config = SettingsConfigDict(env_prefix="MODELKILN_", env_ignore_empty=True, hide_input_in_errors=True)

    data_dir: Path = Field(Path("modelkiln-data"), validate_default=True)
    broker_url: SecretStr | None = None
    database_url: SecretStr | None = None
    storage_url: str | None = None
    log_format: Literal["json", "text"] | None = None

    api_keys: Annotated[list[SecretStr], NoDecode, _COMMA_SEPARATED] = []
    allow_anonymous: bool = False
    cors_origins: Annotated[list[str], NoDecode, _COMMA_SEPARATED] = []
    root_path: str = ""
    signed_url_seconds: int = Field(0, ge=0, le=7 * 86400)
    source_prefixes: Annotated[list[str], NoDecode, _COMMA_SEPARATED] = []
    webhook_secret: SecretStr | None = None
    webhook_networks: Annotated[list[IPvAnyNetwork], NoDecode, _COMMA_SEPARATED] = []
    webhook_retry_seconds: PositiveFloat = 5
    retention_seconds: PositiveFloat | None = None
    cache: bool = True

    queues: Annotated[list[Work], NoDecode, _COMMA_SEPARATED] = []
    concurrency: PositiveInt = 1
    preload_tensorflow: bool = True
    preload_huggingface: bool = True
    heartbeat_file: Path | None = None
    require_sandbox: bool = False
    allow_code: bool = False
    job_seconds: PositiveFloat = 1800
    build_seconds: PositiveFloat = 7200
    trial_seconds: PositiveFloat = _STEP_DEFAULTS.trial_seconds
    job_memory_bytes: PositiveInt | None = None
    wait_seconds: PositiveFloat = 900
    gpu_wait_seconds: float = Field(0, ge=0)
    lease_seconds: PositiveFloat = 30
    max_attempts: PositiveInt = 3
    drain_seconds: float = Field(10, ge=0)

    max_upload_bytes: PositiveInt = 10 * 2**30
    upload_seconds: PositiveFloat = 6 * 3600
    upload_stall_seconds: PositiveFloat = 60
    max_open_uploads: PositiveInt = 256
    min_free_bytes: int | None = Field(None, ge=0)
    max_unpacked_bytes: PositiveInt = _STEP_DEFAULTS.max_unpacked_bytes
    max_file_bytes: PositiveInt = _STEP_DEFAULTS.max_file_bytes
    max_files: PositiveInt = _STEP_DEFAULTS.max_files
    max_options_bytes: PositiveInt = 2**20
    max_queued_jobs: PositiveInt = 1000

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("root_path")
    @classmethod
    def _with_one_leading_slash(cls, path: str) -> str:
        return f"/{path.strip('/')}".rstrip("/")

    @field_validator("source_prefixes")
    @classmethod
    def _as_folders(cls, prefixes: list[str]) -> list[str]:
        if not all(re.fullmatch(r"(s3|gs|az)://[^/]+(/.*)?", prefix) for prefix in prefixes):
            raise ValueError("each must be an s3://, gs:// or az:// URL with a bucket")
        return [f"{prefix.rstrip('/')}/" for prefix in prefixes]

    @field_validator("webhook_secret")
    @classmethod
    def _is_a_key(cls, secret: SecretStr | None) -> SecretStr | None:
        if (
            secret
            and len(base64.b64decode(secret.get_secret_value().removeprefix("whsec_") + "==")) < _SHORTEST_SECRET_BYTES
        ):
            raise ValueError("it must be whsec_ and at least 24 bytes in base64: echo whsec_$(openssl rand -base64 32)")
        return secret

    def folder(self, name: str) -> Path:
        """A subfolder of the data folder, made on first use."""
        path = self.data_dir / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def step_limits(self) -> StepLimits:
        limits = StepLimits.model_validate(self, from_attributes=True)
        limits.job_memory_bytes = self.job_memory_bytes or default_job_memory(self.concurrency)
        return limits

    def may_listen_on(self, host: str) -> bool:
        """Whether the API may serve on an address.

        Without keys, only this machine may call, unless the operator says otherwise.
        """
        if self.api_keys or self.allow_anonymous or host == "localhost":
            return True
        try:
            address = ip_address(host)
        except ValueError:
            return False
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
