"""The schema of an entry of `models`."""

import re
import shlex
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, Self

import jinja2
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from warmroute.cluster import DEFAULT_MODEL, machine
from warmroute.cluster.config_fields import (
    KeyProblem,
    Name,
    Section,
    Text,
    Url,
    as_list,
    check_keys,
    from_environment,
    lower,
    path_of,
)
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
    "accelerator": "vllm",
    "profile": "sim",
}
ATTACH_KEYS = {"attach", "model", "chat_template", "api_key"}
# Entries that serve one name must agree on these, since a prompt is read once for all of them.
SHARED_KEYS = ("model", "chat_template")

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
    "--api-key": "tenants",
}


def vllm_option(argument: str) -> str:
    """In one spelling, and without its value."""
    return argument.partition("=")[0].replace("_", "-")


def _as_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _source(written: str, info: ValidationInfo) -> str:
    """A hub name as it is, or a folder's absolute path."""
    path = path_of(written, info)
    if path.is_dir():
        return str(path.resolve())
    if written.startswith((".", "/", "~")):
        raise ValueError(f"there is no folder {path}")
    return written


def _template_text(written: str, info: ValidationInfo) -> str:
    path = path_of(written, info)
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


def _engine_key(hidden: SecretStr) -> SecretStr:
    """Its length is the engine's affair."""
    if not re.fullmatch(r"[!-~]+", text := from_environment(hidden.get_secret_value())):
        raise ValueError("must be ASCII, with no spaces")
    return SecretStr(text)


def _profile(value: Any) -> Any:
    """A profile's name, or the figures that differ from the default profile's."""
    if not isinstance(value, dict):
        if str(value).lower() not in PROFILES:
            raise ValueError(f"give the figures of a profile, or one of {', '.join(PROFILES)}")
        return PROFILES[value.lower()]
    types: dict[Any, Any] = {int: PositiveInt, float: Annotated[float, Field(ge=0, le=3600)]}
    figures = {field.name: types[field.type] for field in fields(Profile)}
    check_keys(value, figures)
    changes = {}
    for key, written in value.items():
        try:
            changes[key] = TypeAdapter(figures[key]).validate_python(written)
        except ValidationError as error:
            raise KeyProblem(error.errors()[0]["msg"], key) from None
    return replace(PROFILES[DEFAULT_PROFILE], **changes)


EngineKey = Annotated[SecretStr, AfterValidator(_engine_key)]
Source = Annotated[Text, AfterValidator(_source)]
Engine = Annotated[Literal["vllm", "torch", "sim"], BeforeValidator(lower)]


class ModelConfig(Section):
    """Workers to launch for one model or, with `attach`, engines that are already running."""

    model: Text = DEFAULT_MODEL
    name: Text = ""
    # None only with `attach`.
    engine: Engine | None = None
    # 0 until Config has shared out the machine.
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 0
    # Set to scale by queue time, with `workers` as the least.
    max_workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    group: Name | None = None
    gpus: Annotated[int, Field(ge=0)] = 0
    # These two choose among a Ray cluster's nodes.
    accelerator: Text | None = None
    resources: dict[Text, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    tensor_parallel: PositiveInt = 1
    adapters: dict[Text, Source] = Field(default_factory=dict)
    # The file's path in the configuration; its text here.
    chat_template: Annotated[Text, AfterValidator(_template_text)] | None = None
    cache_tokens: PositiveInt | None = None
    context_tokens: PositiveInt | None = None
    block_size: PositiveInt | None = None
    kv_transfer: bool = False
    vllm_args: Annotated[list[str], BeforeValidator(_as_arguments)] = Field(default_factory=list)
    profile: Annotated[Profile, BeforeValidator(_profile)] = PROFILES[DEFAULT_PROFILE]
    attach: Annotated[list[Url], BeforeValidator(as_list), Field(min_length=1)] = Field(
        default_factory=list
    )
    api_key: EngineKey | None = None

    @field_validator("vllm_args")
    @classmethod
    def _no_option_with_a_key(cls, arguments: list[str]) -> list[str]:
        for index, argument in enumerate(arguments):
            if key := _VLLM_OPTION_KEYS.get(option := vllm_option(argument)):
                raise KeyProblem(f"warmroute sets {option} itself; see the key `{key}`", index)
        return arguments

    @model_validator(mode="after")
    def _settle(self, info: ValidationInfo) -> Self:
        given = [key for key in type(self).model_fields if key in self.model_fields_set]
        if self.attach:
            if key := next((key for key in given if key not in ATTACH_KEYS), None):
                raise KeyProblem("does not apply to an attached engine, which is running", key)
            return self
        if self.api_key:
            raise KeyProblem("applies only to attached engines", "api_key")
        if self.max_workers:
            self.workers = self.workers or 1
            if self.max_workers < self.workers:
                raise KeyProblem(f"must be at least `workers`, {self.workers}", "max_workers")
        if key := next((key for key in self.resources if key in ("CPU", "GPU", "memory")), None):
            raise KeyProblem("is not a custom resource; for GPUs, see `gpus`", "resources", key)
        self.name = self.name or self.model
        try:
            self.model = _source(self.model, info)
        except ValueError as error:
            raise KeyProblem(str(error), "model") from None
        self.engine = self.engine or machine.default_engine()
        for key in given:
            if (owner := ENGINE_KEYS.get(key, self.engine)) != self.engine:
                why = "" if "engine" in given else ", which is this machine's default `engine`"
                raise KeyProblem(f"applies to the {owner} engine, not to {self.engine}{why}", key)
        if self.engine == "vllm" and "gpus" not in given and machine.gpu_count():
            self.gpus = self.tensor_parallel
        if 0 < self.gpus < self.tensor_parallel:
            raise KeyProblem(f"must be at least tensor_parallel, {self.tensor_parallel}", "gpus")
        if self.cache_tokens and self.cache_tokens < (self.context_tokens or 0):
            raise KeyProblem("must hold at least one prompt of context_tokens", "cache_tokens")
        return self
