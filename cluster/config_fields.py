"""What the sections of the configuration are built from."""

import difflib
import ipaddress
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from warmroute.cluster.data_folder import MIN_SECRET_CHARACTERS

# A region's or a group's. It goes into reply headers and the names of files.
NAME = r"[A-Za-z0-9._-]{1,64}"


class KeyProblem(ValueError):
    """A problem that belongs to one key below the section being checked."""

    def __init__(self, message: str, *key_path: str | int) -> None:
        super().__init__(message)
        self.key_path = key_path


def check_keys(given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for key in given:
        if key not in names:
            close = difflib.get_close_matches(key.lower(), names, n=1)
            hint = f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(names)}"
            raise KeyProblem(f"unknown key; {hint}", key)


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def path_of(written: str, info: ValidationInfo) -> Path:
    """The validation context is the folder that relative paths start from."""
    return Path(info.context or "", Path(written).expanduser()).absolute()


def base_url(written: str) -> str:
    """A server's URL in one spelling: with a scheme, and without `/v1`."""
    url = urlsplit(written if "://" in written else f"http://{written}")
    if url.username is not None:
        raise ValueError("a URL must not hold a user name or password")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query:
        raise ValueError(f"{written!r} is not a URL like http://127.0.0.1:8001")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"


def ip_address(written: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if written.lower() == "localhost" else written))
    except ValueError:
        raise ValueError(f"{written} is not an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def from_environment(written: str) -> str:
    """`$NAME` and `${NAME}` stand for that variable, so that a file need hold no secret."""
    if not (match := re.fullmatch(r"\$([A-Z_][A-Z0-9_]*)|\$\{(\w+)\}", written)):
        return written
    if not (value := os.environ.get(name := match[1] or match[2], "").strip()):
        raise ValueError(f"the environment variable {name} is not set")
    return value


def _secret(written: str) -> SecretStr:
    """No message from here quotes the value."""
    text = from_environment(written)
    if not re.fullmatch(r"[!-~]*", text) or "," in text:
        raise ValueError("must be ASCII, with no spaces or commas. Give several keys as a list")
    if len(text) < MIN_SECRET_CHARACTERS:
        raise ValueError(
            f"needs at least {MIN_SECRET_CHARACTERS} characters; `openssl rand -hex 24` makes one"
        )
    return SecretStr(text)


def revealed(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Secret = Annotated[SecretStr, AfterValidator(lambda hidden: _secret(hidden.get_secret_value()))]
Rate = Annotated[int, Field(gt=0, le=10**15)]
Size = Annotated[ByteSize, Field(gt=0)]
Url = Annotated[Text, AfterValidator(base_url)]


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError(f"expected `key: value` lines, from {', '.join(cls.model_fields)}")
        check_keys(data, cls.model_fields)
        # A key with nothing after it keeps its default.
        return {key: value for key, value in data.items() if value is not None}
