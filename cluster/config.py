"""The configuration's schema. docs/configuration.md describes every key."""

import difflib
import ipaddress
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import jinja2
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from warmroute.cluster import DEFAULT_MODEL, DEFAULT_PORT, machine, router_url
from warmroute.cluster.data_folder import MIN_SECRET_CHARACTERS, default_store
from warmroute.router.core.job import QueueLimits, Upkeep
from warmroute.workers.engine.profile import DEFAULT_PROFILE, PROFILES, Profile

MAX_WORKERS = 256
MAX_TEMPLATE_BYTES = 1 << 20

# The keys that only some engines have a use for.
ENGINE_KEYS = {
    "gpus": "vllm",
    "tensor_parallel": "vllm",
    "adapters": "vllm",
    "vllm_args": "vllm",
    "kv_transfer": "vllm",
    "profile": "sim",
}
ATTACH_KEYS = {"attach", "model", "chat_template"}

# vLLM's options that the router or Ray must know about too, and the key that sets each.
_VLLM_OPTION_KEYS = {
    "--model": "model",
    "--served-model-name": "name",
    "--chat-template": "chat_template",
    "--tensor-parallel-size": "tensor_parallel",
    "-tp": "tensor_parallel",
    "--block-size": "block_size",
    "--host": "host",
    "--port": "port",
    "--uds": "port",
}


class KeyProblem(ValueError):
    """A problem that belongs to one key below the section being checked."""

    def __init__(self, message: str, *key_path: str | int) -> None:
        super().__init__(message)
        self.key_path = key_path


def _check_keys(given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for key in given:
        if key not in names:
            close = difflib.get_close_matches(key.lower(), names, n=1)
            hint = f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(names)}"
            raise KeyProblem(f"unknown key; {hint}", key)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _path(written: str, info: ValidationInfo) -> Path:
    """The validation context is the folder that relative paths start from."""
    return Path(info.context or "", Path(written).expanduser()).absolute()


def _source(written: str, info: ValidationInfo) -> str:
    """A hub name as it is, or a folder's absolute path."""
    path = _path(written, info)
    if path.is_dir():
        return str(path.resolve())
    if written.startswith((".", "/", "~")):
        raise ValueError(f"there is no folder {path}")
    return written


def _template_text(written: str, info: ValidationInfo) -> str:
    path = _path(written, info)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(text) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"{path} is larger than the limit of 1 MiB")
        # Only lexed, since templates use tags that a plain environment cannot parse.
        kinds = {kind for _, kind, _ in jinja2.Environment().lex(text)}
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{path}:{error.lineno}: {error.message}") from None
    if "variable_begin" not in kinds:
        raise ValueError(f"{path} is not a Jinja template: it has no {{{{ expression }}}}")
    return text


def _base_url(written: str) -> str:
    """A server's URL in one spelling: with a scheme, and without `/v1`."""
    url = urlsplit(written if "://" in written else f"http://{written}")
    if url.username is not None:
        raise ValueError("a URL must not hold a user name or password")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query:
        raise ValueError(f"{written!r} is not a URL like http://127.0.0.1:8001")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"


def _address(written: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if written.lower() == "localhost" else written))
    except ValueError:
        raise ValueError(f"{written} is not an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def _from_environment(written: str) -> str:
    """`$NAME` and `${NAME}` stand for that variable, so that a file need hold no secret."""
    if not (match := re.fullmatch(r"\$([A-Z_][A-Z0-9_]*)|\$\{(\w+)\}", written)):
        return written
    if not (value := os.environ.get(name := match[1] or match[2], "").strip()):
        raise ValueError(f"the environment variable {name} is not set")
    return value


def _secret(written: str) -> SecretStr:
    """No message from here quotes the value."""
    text = _from_environment(written)
    if not re.fullmatch(r"[!-~]*", text) or "," in text:
        raise ValueError("must be ASCII, with no spaces or commas. Give several keys as a list")
    if len(text) < MIN_SECRET_CHARACTERS:
        raise ValueError(
            f"needs at least {MIN_SECRET_CHARACTERS} characters; `openssl rand -hex 24` makes one"
        )
    return SecretStr(text)


def _store(written: Any, info: ValidationInfo) -> Path | str:
    text = _from_environment(written) if isinstance(written, str) else ""
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() in ("postgres", "postgresql"):
        # Otherwise part of the password would be taken for the host, and be shown as one.
        if not re.fullmatch(r"([^@/]*@)?(\[.*\]|[^@/:?]*)(:\d+)?([/?][^@]*)?", rest):
            raise ValueError("is not a valid URL. In a password, write @ as %40 and / as %2F")
        return f"postgresql://{rest}"
    # The second is PostgreSQL's other notation, which would make a file named after a password.
    if is_url or not text or re.search(r"\b(host|dbname)=", text):
        raise ValueError("give a SQLite file's path, or postgresql://user:password@host/database")
    if (path := _path(text, info)).is_dir():
        raise ValueError(f"{path} is a folder; name a file, such as {path / 'store.db'}")
    return path


def _profile(value: Any) -> Any:
    """A profile's name, or the figures that differ from the default profile's."""
    if not isinstance(value, dict):
        if str(value).lower() not in PROFILES:
            raise ValueError(f"give the figures of a profile, or one of {', '.join(PROFILES)}")
        return PROFILES[value.lower()]
    types: dict[Any, Any] = {int: PositiveInt, float: Annotated[float, Field(ge=0, le=3600)]}
    figures = {field.name: types[field.type] for field in fields(Profile)}
    _check_keys(value, figures)
    changes = {}
    for key, written in value.items():
        try:
            changes[key] = TypeAdapter(figures[key]).validate_python(written)
        except ValidationError as error:
            raise KeyProblem(error.errors()[0]["msg"], key) from None
    return replace(PROFILES[DEFAULT_PROFILE], **changes)


Text = Annotated[str, Field(min_length=1)]
Source = Annotated[Text, AfterValidator(_source)]
Secret = Annotated[SecretStr, AfterValidator(lambda hidden: _secret(hidden.get_secret_value()))]
Rate = Annotated[int, Field(gt=0, le=10**15)]
Size = Annotated[ByteSize, Field(gt=0)]
Engine = Annotated[Literal["vllm", "torch", "sim"], BeforeValidator(_lower)]


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError(f"expected `key: value` lines, from {', '.join(cls.model_fields)}")
        _check_keys(data, cls.model_fields)
        # A key with nothing after it keeps its default.
        return {key: value for key, value in data.items() if value is not None}


class QueueConfig(Section):
    max_wait_s: Annotated[float, Field(gt=0)] = QueueLimits().max_wait_s
    max_bytes: Size = ByteSize(QueueLimits().max_bytes)


class UpkeepConfig(Section):
    enabled: bool = Upkeep().enabled
    lease_share: Annotated[float, Field(ge=0, le=0.9)] = Upkeep().lease_share
    time_share: Annotated[float, Field(ge=0.001, le=1)] = Upkeep().time_share


class TenantConfig(Section):
    name: Annotated[Text, Field(max_length=64)]
    keys: Annotated[list[Secret], BeforeValidator(_as_list), Field(min_length=1)]
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1.0
    # None for a part in proportion to the weight.
    lease_share: Annotated[float, Field(ge=0, le=1)] | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None


class ModelConfig(Section):
    """Workers to launch for one model or, with `attach`, engines that are already running."""

    model: Text = DEFAULT_MODEL
    name: Text = ""
    # None only with `attach`.
    engine: Engine | None = None
    # 0 until Config has shared out the machine.
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 0
    gpus: Annotated[int, Field(ge=0)] = 0
    tensor_parallel: PositiveInt = 1
    adapters: dict[Text, Source] = {}
    # The file's path in the configuration; its text here.
    chat_template: Annotated[Text, AfterValidator(_template_text)] | None = None
    cache_tokens: PositiveInt | None = None
    context_tokens: PositiveInt | None = None
    block_size: PositiveInt | None = None
    kv_transfer: bool = False
    vllm_args: Annotated[list[str], BeforeValidator(_as_arguments)] = []
    profile: Annotated[Profile, BeforeValidator(_profile)] = PROFILES[DEFAULT_PROFILE]
    attach: Annotated[
        list[Annotated[Text, AfterValidator(_base_url)]],
        BeforeValidator(_as_list),
        Field(min_length=1),
    ] = []

    @field_validator("vllm_args")
    @classmethod
    def _no_option_with_a_key(cls, arguments: list[str]) -> list[str]:
        for index, argument in enumerate(arguments):
            option = argument.partition("=")[0].replace("_", "-")
            if key := _VLLM_OPTION_KEYS.get(option):
                raise KeyProblem(f"warmroute sets {option} itself; see the key `{key}`", index)
        return arguments

    @model_validator(mode="after")
    def _settle(self, info: ValidationInfo) -> Self:
        given = [key for key in type(self).model_fields if key in self.model_fields_set]
        if self.attach:
            if key := next((key for key in given if key not in ATTACH_KEYS), None):
                raise KeyProblem("does not apply to an attached engine, which is running", key)
            return self
        self.name = self.name or self.model
        try:
            self.model = _source(self.model, info)
        except ValueError as error:
            raise KeyProblem(str(error), "model") from None
        self.engine = self.engine or machine.default_engine()
        for key in given:
            if (owner := ENGINE_KEYS.get(key, self.engine)) != self.engine:
                raise KeyProblem(f"applies to the {owner} engine, not to {self.engine}", key)
        if self.engine == "vllm" and "gpus" not in given and machine.gpu_count():
            self.gpus = self.tensor_parallel
        if 0 < self.gpus < self.tensor_parallel:
            raise KeyProblem(f"must be at least tensor_parallel, {self.tensor_parallel}", "gpus")
        if self.cache_tokens and self.cache_tokens < (self.context_tokens or 0):
            raise KeyProblem("must hold at least one prompt of context_tokens", "cache_tokens")
        return self


class Config(Section):
    # It goes into a reply header.
    region: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,64}$")] = "local"
    host: Annotated[str, AfterValidator(_address)] = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = DEFAULT_PORT
    max_body_bytes: Size = ByteSize(32 << 20)
    queue: QueueConfig = QueueConfig()
    upkeep: UpkeepConfig = UpkeepConfig()
    min_lease_tokens: Annotated[int, Field(ge=0)] = 512
    tenants: list[TenantConfig] = []
    admin_key: Secret | None = None
    secret: Secret | None = None
    # A Path for SQLite, or PostgreSQL's URL.
    store: Annotated[Path | str, PlainValidator(_store)] = Field(
        default_factory=default_store, repr=False
    )
    keep_responses_days: Annotated[float, Field(gt=0, le=36500)] = 30
    models: Annotated[list[ModelConfig], Field(min_length=1)]

    @property
    def url(self) -> str:
        """Where this machine reaches the router."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return router_url(host, self.port)

    @model_validator(mode="after")
    def _keys_guard_the_address(self) -> Self:
        address = ipaddress.ip_address(self.host)
        if not address.is_loopback and not self.tenants:
            message = "is not a loopback address. To serve other machines, list `tenants` with keys"
            raise KeyProblem(f"{self.host} {message}", "host")
        if not (address.is_loopback or address.is_unspecified or self.admin_key):
            message = "leaves out loopback, so even this machine's admin calls need an `admin_key`"
            raise KeyProblem(f"{self.host} {message}", "host")
        return self

    @model_validator(mode="after")
    def _tenants_are_apart(self) -> Self:
        if self.secret and self.secret == self.admin_key:
            raise KeyProblem("is the same as `admin_key`", "secret")
        owners = {self.admin_key: "`admin_key`", self.secret: "`secret`"}
        names = set()
        for index, tenant in enumerate(self.tenants):
            if tenant.name in names:
                raise KeyProblem(f"{tenant.name} is listed twice", "tenants", index, "name")
            names.add(tenant.name)
            owner = f"a key of the tenant {tenant.name}"
            for key in tenant.keys:
                if owners.setdefault(key, owner) != owner:
                    raise KeyProblem(f"one is also {owners[key]}", "tenants", index, "keys")
        return self

    @model_validator(mode="after")
    def _nothing_twice(self) -> Self:
        seen = set()
        for index, entry in enumerate(self.models):
            names = {"attach": entry.attach, "name": [entry.name], "adapters": entry.adapters}
            for key, written in names.items():
                for name in filter(None, written):
                    if name in seen:
                        raise KeyProblem(f"{name} is listed twice", "models", index, key)
                    seen.add(name)
        return self

    @model_validator(mode="after")
    def _share_out_the_machine(self) -> Self:
        """Models with no worker count get the spare GPUs in equal parts, or two workers."""
        undecided = [entry for entry in self.models if entry.engine and not entry.workers]
        if wanted := sum(entry.gpus for entry in undecided):
            spare = machine.gpu_count() - sum(entry.gpus * entry.workers for entry in self.models)
        for entry in undecided:
            entry.workers = max(1, spare // wanted) if entry.gpus else 2
        return self
