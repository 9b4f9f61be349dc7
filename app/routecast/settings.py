"""Settings of the service and the nightly job, from keywords, the environment and a TOML file."""

import difflib
import glob
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from irl_core.errors import InputError
from irl_core.ingest.options import ReadOptions
from irl_core.methods.registry import METHODS
from routecast.urls import is_url

_ENVIRONMENT_PREFIX = "ROUTECAST_"
_MAP_QUERY = re.compile(r"(place|bbox):.*|[-+\d. ]+(,[-+\d. ]+){3}")
# For a Service named routecast, Kubernetes sets ROUTECAST_PORT to such a URL in every pod.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_UNKNOWN_NAME_ERRORS = "extra_forbidden", "unexpected_keyword_argument"


def _convert_path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _split_at_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _validate_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"must be one of {', '.join(METHODS)}")
    return name


_Location = Annotated[str, BeforeValidator(_convert_path_to_text)]  # a path, a URL or a map query


class Settings(BaseSettings):
    """Validated settings. docs/service.md and docs/operations.md describe each field.

    The constructor uses only its arguments. `load` also reads the environment and a file.
    """

    model_config = SettingsConfigDict(
        env_prefix=_ENVIRONMENT_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
    )

    store: _Location | None = None

    # The nightly job
    map: _Location | None = None
    features: Annotated[list[Path], BeforeValidator(_wrap_in_list)] = []
    trips: Annotated[list[_Location], NoDecode, BeforeValidator(_wrap_in_list)] = []
    method: Annotated[str, AfterValidator(_validate_method)] = "maxent"
    scheduler: str | None = None
    reading: ReadOptions = ReadOptions()
    window_days: float = Field(default=365, gt=0)
    keep_versions: int = Field(default=7, ge=1)
    max_odd_share: float = Field(default=0.6, gt=0, le=1)
    cron_time_zone: ZoneInfo = ZoneInfo("UTC")
    driver_history: bool = False
    seed: int = Field(default=0, ge=0, lt=2**32)

    # The service
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    workers: int = Field(default=1, ge=1)
    api_key: SecretStr | None = None
    no_auth: bool = False
    cors_origins: Annotated[list[str], NoDecode, BeforeValidator(_split_at_commas)] = []
    closures: Path | None = None
    base_map: str | None = Field(default=None, pattern=r"^https?://[\w.:-]+/")
    max_pending: int = Field(default=64, ge=1)
    # Longer than the 60 s for which load balancers commonly reuse an idle connection.
    keep_alive_seconds: int = Field(default=75, ge=1)

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        **_: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Disable pydantic's implicit sources, since `load` merges the sources itself."""
        return (init_settings,)

    @classmethod
    def load(cls, config_path: Path | None = None, /, **overrides: Any) -> Settings:
        """Return the settings from `overrides`, the environment and a file, in that precedence.

        An override of None counts as unset.

        Raises:
            InputError: A setting is unknown or invalid, or the file is unreadable. The message
                names the source and the setting, but not the value, which may be a secret.
        """
        sources = {
            str(config_path): _read_config_file(config_path) if config_path else {},
            "the environment": _read_environment(),
            "the arguments": {
                name: value
                for name, value in overrides.items()
                if value is not None or name not in cls.model_fields
            },
        }
        values: dict[str, Any] = {}
        for source_values in sources.values():
            values = _merge_values(values, source_values)
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(_format_validation_error(error, sources)) from None

    def get_required(self, name: str) -> Any:
        """Return the setting `name`. Raises InputError if it is unset or empty."""
        value = getattr(self, name)
        if not value:
            variable = _ENVIRONMENT_PREFIX + name.upper()
            raise InputError(f"`{name}` is not set, in a `config=...` file or as {variable}")
        return value


def _read_environment() -> dict[str, Any]:
    try:
        values = EnvSettingsSource(Settings)()
    except SettingsError as error:
        raise InputError(f"the environment: {error}") from None
    if _SERVICE_LINK.match(str(values.get("port"))):
        del values["port"]
    if "trips" in values:
        values["trips"] = _split_at_commas(values["trips"])
    return values


def _read_config_file(config_path: Path) -> dict[str, Any]:
    """Return the file's values, with relative paths resolved against its directory."""
    try:
        document = tomllib.loads(config_path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{config_path}: can't be read ({error.strerror})") from error
    except ValueError as error:
        raise InputError(f"{config_path}: not valid TOML in UTF-8 ({error})") from error
    values = {name.lower().replace("-", "_"): value for name, value in document.items()}
    directory = config_path.absolute().parent

    for name in values.keys() & {"store", "closures"}:
        values[name] = _resolve_path(values[name], directory)
    if "map" in values and not _MAP_QUERY.fullmatch(str(values["map"])):
        values["map"] = _resolve_path(values["map"], directory)
    for name in values.keys() & {"trips", "features"}:
        paths = values[name] if isinstance(values[name], list) else [values[name]]
        values[name] = [
            _resolve_path(path, directory, allow_glob=name == "trips") for path in paths
        ]
    return values


def _resolve_path(value: Any, directory: Path, *, allow_glob: bool = False) -> Any:
    """Return `value` relative to `directory`. URLs and values of other types are unchanged."""
    if not isinstance(value, str) or is_url(value):
        return value
    path = Path(value).expanduser()
    if allow_glob and not (directory / path).exists():
        return str(glob.escape(str(directory)) / path)
    return str(directory / path)


def _merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Nested tables are merged by key."""
    merged = dict(base)
    for name, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(base.get(name), Mapping):
            merged[name] = _merge_values(base[name], value)
        else:
            merged[name] = value
    return merged


def _format_validation_error(error: ValidationError, sources: Mapping[str, Any]) -> str:
    """Describe the first error. `sources` holds each source's values, in rising precedence."""
    detail = error.errors()[0]
    location = detail["loc"]
    source_name = max(
        reversed(list(sources)), key=lambda name: _count_keys(sources[name], location)
    )
    setting_name = ".".join(map(str, location))
    reason = detail["msg"].removeprefix("Value error, ")
    if detail["type"] in _UNKNOWN_NAME_ERRORS:
        reason = "no such setting"
        for suggestion in difflib.get_close_matches(setting_name, Settings.model_fields, 1, 0.75):
            reason += f"; did you mean `{suggestion}`?"
    return f"{source_name}: {setting_name}: {reason}"


def _count_keys(values: Any, location: tuple[int | str, ...]) -> int:
    """Return how many leading keys of `location` exist in the nested tables `values`."""
    if not location or not isinstance(values, Mapping) or location[0] not in values:
        return 0
    return 1 + _count_keys(values[location[0]], location[1:])
