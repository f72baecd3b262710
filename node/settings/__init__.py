"""The schema and loader of the configuration file."""

import os
import re
import tomllib
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from node.settings import fields
from node.settings.dicom import ArchiveSettings, DeliverySettings, Destination, ListenerSettings
from node.settings.fields import Name, NameOrPath, Network, Port, ResolvedPath, Seconds, SettingsTable, Url
from node.settings.model_names import DEFAULT_BRAIN_MODEL, DEFAULT_TUMOUR_MODEL, DEVICE_PATTERN, OFFLINE_TUMOUR_MODEL
from pipelines.errors import SetupError
from pipelines.response.rules import Rules
from pipelines.vocabulary import Role

CONFIG_FILENAME = "glionode.toml"


def _get_user_models_directory() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "glionode", "models")


class ModelSettings(SettingsTable):
    """The `[models]` table."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    brain: Name = DEFAULT_BRAIN_MODEL
    tumour: NameOrPath = DEFAULT_TUMOUR_MODEL
    for_missing_sequences: list[Name] = []
    incomplete_exams: Annotated[Literal["process", "hold"], fields.CASE_INSENSITIVE] = "process"
    mirroring: bool = False
    folds: list[Name] = []
    members: list[Name] = []
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] = "auto"
    directory: ResolvedPath = Field(default_factory=_get_user_models_directory)
    download_from: Url = ""
    timeout_seconds: Annotated[float, Field(gt=0, le=14 * 86400)] = 3600

    @property
    def tumour_models(self) -> list[str]:
        """The names of the tumour models, in the order in which they are tried."""
        bundled = [OFFLINE_TUMOUR_MODEL] if self.incomplete_exams == "process" else []
        return list(dict.fromkeys([self.tumour, *self.for_missing_sequences, *bundled]))


class SeriesRule(SettingsTable):
    """A `[[series_rules]]` entry, which assigns `role` to the series that match the pattern `name`."""

    name: Name
    role: Annotated[Role, BeforeValidator(lambda role: str(role).strip().lower().replace("t1gd", "t1c"))]


class WebSettings(SettingsTable):
    """The `[web]` table."""

    host: Name = "127.0.0.1"
    port: Port = 8080
    enabled: bool = True
    certificate: ResolvedPath | None = None
    key: ResolvedPath | None = None
    proxies: list[Network] = []
    session_hours: float = Field(12, gt=0, le=720)

    @model_validator(mode="after")
    def _check_key_has_certificate(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("key needs its certificate")
        return self

    @model_validator(mode="after")
    def _require_tls_off_loopback(self) -> Self:
        if self.enabled and not (fields.is_loopback(self.host) or self.certificate or self.proxies):
            raise ValueError(
                f'host "{self.host}" can be reached from other machines, so give a certificate and its key for TLS, '
                'or the address of the proxy that does TLS, as in proxies = ["10.0.0.5"]'
            )
        return self


class WorkerSettings(SettingsTable):
    """The `[workers]` table."""

    in_serve: bool = True
    takeover_seconds: Annotated[Seconds, Field(ge=1)] = 60


def _parse_days_or_never(value: object) -> float | str:
    if (text := str(value).strip().lower()) == "never":
        return text
    with suppress(ValueError):
        if 0 < float(text) <= 36500:
            return float(text)
    raise ValueError('give a number of days above 0, or "never"')


def _normalise_database_url(url: str) -> str:
    """Validate `url` and add its driver. A badly delimited password would be parsed, and quoted, as a host or port."""
    if url.partition("?")[0].count("@") > 1:
        raise ValueError("write an @ in its password as %40")
    if url := re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url.strip()):
        from sqlalchemy import make_url  # imported late, because commands without a database do not need it
        from sqlalchemy.exc import ArgumentError

        try:
            make_url(url)
        except ArgumentError, ValueError:
            raise ValueError("write it as in postgresql+psycopg://user:password@host:5432/name") from None
    return url


def _normalise_method(rules: object) -> object:
    if isinstance(rules, dict) and "method" in rules:
        return rules | {"method": str(rules["method"]).strip().lower()}
    return rules


class RetentionSettings(SettingsTable):
    """The `[retention]` table."""

    unused_series_days: Annotated[float | Literal["never"], BeforeValidator(_parse_days_or_never)] = 30
    reserve_gb: Annotated[float, Field(ge=0, le=1e6)] | None = None


class AlertSettings(SettingsTable):
    """The `[alerts]` table."""

    webhook_url: Url = ""
    stuck_minutes: float = Field(60, ge=0, le=1e6)


class Settings(BaseSettings):
    """The complete configuration. `GLIONODE_` environment variables override the file."""

    model_config = SettingsConfigDict(env_prefix="GLIONODE_", env_nested_delimiter="__", frozen=True)

    data_dir: ResolvedPath = Path("data")
    database_url: Annotated[str, AfterValidator(_normalise_database_url)] = ""
    release: Annotated[Literal["automatic", "after-review"], fields.CASE_INSENSITIVE] = "automatic"
    listener: ListenerSettings = ListenerSettings()
    models: ModelSettings = Field(default_factory=ModelSettings)
    series_rules: list[SeriesRule] = []
    destinations: list[Destination] = []
    delivery: DeliverySettings = DeliverySettings()
    archive: ArchiveSettings | None = None
    response: Annotated[Rules, BeforeValidator(_normalise_method)] = Rules()
    web: WebSettings = WebSettings()
    workers: WorkerSettings = WorkerSettings()
    retention: RetentionSettings = RetentionSettings()
    alerts: AlertSettings = AlertSettings()

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: Any, **sources: PydanticBaseSettingsSource
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources in order of precedence: the environment, then the constructor's arguments."""
        return sources["env_settings"], sources["init_settings"]

    @model_validator(mode="after")
    def _check_unique_destinations(self) -> Self:
        if len({destination.name for destination in self.destinations}) < len(self.destinations):
            raise ValueError("two destinations have the same name")
        return self


def load_settings(path: Path | None) -> Settings:
    """Load the settings from `path`, or from only the defaults and the environment if it is None.

    Relative paths are resolved against the file's directory. Raises SetupError if the configuration is invalid.
    """
    token = fields.CONFIG_DIRECTORY.set(path.absolute().parent if path else Path.cwd())
    try:
        return Settings(**tomllib.loads(path.read_text(encoding="utf-8-sig") if path else ""))
    except FileNotFoundError as error:
        raise SetupError(f"There is no {path}. Name yours with --config, or make one with `glionode init`.") from error
    except ValidationError as error:
        causes = [cause for cause in error.errors() if cause["type"] != "default_factory_not_called"]
        details = "; ".join(map(_format_error, causes))
        raise SetupError(f"Correct {path or 'the GLIONODE_ environment variables'}: {details}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error
    except SettingsError as error:
        raise SetupError(f"A GLIONODE_ environment variable is not valid: {error}. Correct it.") from error
    finally:
        fields.CONFIG_DIRECTORY.reset(token)


def _format_error(error: ErrorDetails) -> str:
    """Format `error` without the offending value, which may be a password."""
    key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in error["loc"])
    if error["type"] != "extra_forbidden":
        message = error["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    field_names = {*Settings.model_fields, *Rules.model_fields, *_collect_field_names(SettingsTable)}
    name = str(error["loc"][-1])
    if name in field_names:
        return f"{key} is not a setting ({name} belongs under another heading, or above the first one)"
    close_matches = get_close_matches(name.lower(), field_names, 1)
    return f"{key} is not a setting" + (f" (did you mean {close_matches[0]}?)" if close_matches else "")


def _collect_field_names(table: type[SettingsTable]) -> set[str]:
    return set(table.model_fields).union(*map(_collect_field_names, table.__subclasses__()))
