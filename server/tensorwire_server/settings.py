"""The server's settings: flags first, then TENSORWIRE_* variables, then defaults."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tensorwire_server.http.guard import is_loopback
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.limits import parse_size


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORWIRE_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(7470, ge=0, le=65535)
    places: Names = ["auto"]
    token: SecretStr | None = None
    memory_limit: Annotated[int, BeforeValidator(parse_size)] | None = None
    lease: float = Field(600, ge=0.1, le=1e9)
    grace: float = Field(30, ge=0, le=1e9)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    program: Names = []
    optimise: bool = True


def load_settings(flags: dict[str, Any]) -> Settings:
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidArgumentError(f"--{name.replace('_', '-')} (TENSORWIRE_{name.upper()}): {reason}") from None
    if settings.token is not None:
        token = settings.token.get_secret_value().strip()
        if not (token and token.isascii() and token.isprintable()):
            raise InvalidArgumentError("the token must be printable ASCII, and not empty")
        settings.token = SecretStr(token)
    elif not is_loopback(settings.host):
        raise InvalidArgumentError(
            f"listening on {settings.host} needs --token (TENSORWIRE_TOKEN), or anyone who can reach it could use it"
        )
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise InvalidArgumentError("--tls-cert and --tls-key go together")
    return settings
