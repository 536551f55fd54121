"""The server's settings: flags first, then TENSORWIRE_* variables, then defaults."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AnyHttpUrl, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tensorwire_shared.addresses import DEFAULT_PORT, check_token, is_loopback
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.limits import GIB, KIB, MIB, parse_size


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _origins(urls: list[str]) -> list[str]:
    """As a browser writes them. It sends no path, so one that was pasted along makes no difference."""
    origins = []
    for text in (part for url in urls for part in _split(url)):
        if "*" in text or not text.lower().startswith(("http://", "https://")):
            raise ValueError(f"name each web app by its URL, such as https://app.example.com, not {brief(text)}")
        url = AnyHttpUrl(text)
        is_default = url.port == {"http": 80, "https": 443}[url.scheme]
        origins.append(f"{url.scheme}://{url.host}" + f":{url.port}" * (not is_default))
    return origins


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORWIRE_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    places: Names = ["auto"]
    token: SecretStr | None = None
    token_file: Path | None = None
    users: Path | None = None
    memory_limit: Annotated[int, BeforeValidator(parse_size)] | None = None
    lease: float = Field(600, ge=0.1, le=1e9)
    max_lease: float = Field(24 * 3600, ge=0, le=1e9)
    grace: float = Field(30, ge=0, le=1e9)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    program: Names = []
    allow_origin: Annotated[Names, AfterValidator(_origins)] = []
    data_dir: Path | None = None
    cache_size: Annotated[int, BeforeValidator(parse_size)] = 32 * GIB
    dask: str | None = None
    dask_chunk: Annotated[int, BeforeValidator(parse_size)] = Field(32 * MIB, ge=KIB)
    log_format: Literal["text", "json"] = "text"
    kernels: Literal["auto", "plain"] = "auto"
    optimise: bool = True


def load_settings(flags: dict[str, Any]) -> Settings:
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidArgumentError(f"--{name.replace('_', '-')} (TENSORWIRE_{name.upper()}): {reason}") from None
    if settings.token_file is not None:
        try:
            filed = settings.token_file.expanduser().read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise InvalidArgumentError(f"cannot read the token file {settings.token_file}: {error.strerror}") from None
        if settings.token is not None:
            raise InvalidArgumentError("give only one of --token, --token-file and --users")
        settings.token = SecretStr(filed)
    if settings.token is not None:
        settings.token = SecretStr(check_token(settings.token.get_secret_value()))
        if not settings.token.get_secret_value():
            raise InvalidArgumentError("the token is empty")
        if settings.users is not None:
            raise InvalidArgumentError("give only one of --token, --token-file and --users")
    elif settings.users is None and not is_loopback(settings.host):
        raise InvalidArgumentError(
            f"listening on {settings.host} needs --token, --token-file or --users (TENSORWIRE_TOKEN, "
            "TENSORWIRE_TOKEN_FILE or TENSORWIRE_USERS), or anyone who can reach it could use it"
        )
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise InvalidArgumentError("--tls-cert and --tls-key go together")
    return settings
