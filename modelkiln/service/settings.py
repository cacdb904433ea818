"""The `MODELKILN_*` environment variables."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from modelkiln.contract.steps import StepLimits

_STEP_DEFAULTS = StepLimits()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MODELKILN_", env_ignore_empty=True, hide_input_in_errors=True)

    data_dir: Path = Field(Path("modelkiln-data"), validate_default=True)
    broker_url: SecretStr | None = None
    database_url: SecretStr | None = None
    storage_url: str | None = None
    api_keys: Annotated[list[SecretStr], NoDecode] = []

    concurrency: PositiveInt = 1
    job_seconds: PositiveFloat = 1800
    trial_seconds: PositiveFloat = _STEP_DEFAULTS.trial_seconds
    job_memory_bytes: PositiveInt | None = None
    wait_seconds: PositiveFloat = 900
    lease_seconds: PositiveFloat = 30
    max_attempts: PositiveInt = 3
    drain_seconds: float = Field(10, ge=0)

    max_upload_bytes: PositiveInt = 10 * 2**30
    max_unpacked_bytes: PositiveInt = _STEP_DEFAULTS.max_unpacked_bytes
    max_files: PositiveInt = _STEP_DEFAULTS.max_files
    max_options_bytes: PositiveInt = 2**20

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("api_keys", mode="before")
    @classmethod
    def _split_keys(cls, keys: Any) -> Any:
        return [key.strip() for key in keys.split(",") if key.strip()] if isinstance(keys, str) else keys

    def folder(self, name: str) -> Path:
        """A subfolder of the data folder, made on first use."""
        path = self.data_dir / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def step_limits(self) -> StepLimits:
        return StepLimits.model_validate(self, from_attributes=True)
