"""Field types and the base class of the settings tables."""

import ipaddress
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator


def _validate_ae_title(text: str) -> str:
    if not (0 < len(text) <= 16 and text.isascii() and text.isprintable() and "\\" not in text):
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return text


def _validate_network(text: str) -> str:
    ipaddress.ip_network(text)
    return text


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or localhost."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def resolve_path(path: Path) -> Path:
    """Expand `~` in `path` and make it absolute, relative to CONFIG_DIRECTORY or else the working directory."""
    try:
        return (CONFIG_DIRECTORY.get(None) or Path.cwd()) / path.expanduser()
    except RuntimeError as error:
        raise ValueError(f'"{path.parts[0]}" is not a home directory; a path in your own begins with ~/') from error


CONFIG_DIRECTORY: ContextVar[Path] = ContextVar("CONFIG_DIRECTORY")
"""The directory of the configuration file that is being loaded."""

ResolvedPath = Annotated[Path, AfterValidator(resolve_path)]
"""A path that may be relative in the file, and is absolute after loading."""
Network = Annotated[str, AfterValidator(_validate_network)]
Url = Annotated[str, Field(pattern=r"^(https?://.+)?$")]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Name = Annotated[str, Field(min_length=1)]
NameOrPath = Annotated[Name, AfterValidator(lambda name: str(resolve_path(Path(name))) if "/" in name else name)]
Port = Annotated[int, Field(ge=1, le=65535)]
Seconds = Annotated[float, Field(ge=0, le=365 * 86400)]
CASE_INSENSITIVE = BeforeValidator(lambda text: str(text).strip().lower())


class SettingsTable(BaseModel):
    """An immutable table of the configuration file that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, validate_default=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_as_number(cls, value: object, info: ValidationInfo) -> object:
        """Reject a boolean in a numeric field. `false` would be coerced to 0, which rarely disables a feature."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float):
            raise ValueError("give a number")
        return value
