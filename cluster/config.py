"""The configuration's schema. docs/configuration.md describes every key."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from warmroute.cluster import DEFAULT_PORT, machine, router_url
from warmroute.cluster.config_fields import (
    KeyProblem,
    Name,
    Rate,
    Secret,
    Section,
    Size,
    Text,
    as_list,
    from_environment,
    ip_address,
    path_of,
)
from warmroute.cluster.config_models import SHARED_KEYS, ModelConfig
from warmroute.cluster.data_folder import default_store
from warmroute.cluster.region_config import RegionsConfig, check_regions
from warmroute.protos.trust import Trust
from warmroute.router.core.job import QueueLimits, Upkeep


def _store(written: Any, info: ValidationInfo) -> Path | str:
    text = from_environment(written) if isinstance(written, str) else ""
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() in ("postgres", "postgresql"):
        # Otherwise part of the password would be taken for the host, and be shown as one.
        if not re.fullmatch(r"([^@/]*@)?(\[.*\]|[^@/:?]*)(:\d+)?([/?][^@]*)?", rest):
            raise ValueError("is not a valid URL. In a password, write @ as %40 and / as %2F")
        return f"postgresql://{rest}"
    # The second is PostgreSQL's other notation, which would make a file named after a password.
    if is_url or not text or re.search(r"\b(host|dbname)=", text):
        raise ValueError("give a SQLite file's path, or postgresql://user:password@host/database")
    if (path := path_of(text, info)).is_dir():
        raise ValueError(f"{path} is a folder; name a file, such as {path / 'store.db'}")
    return path


class QueueConfig(Section):
    max_wait_s: Annotated[float, Field(gt=0)] = QueueLimits().max_wait_s
    max_bytes: Size = ByteSize(QueueLimits().max_bytes)


class UpkeepConfig(Section):
    enabled: bool = Upkeep().enabled
    lease_share: Annotated[float, Field(ge=0, le=0.9)] = Upkeep().lease_share
    time_share: Annotated[float, Field(ge=0.001, le=1)] = Upkeep().time_share


class AutoscaleConfig(Section):
    queue_s: Annotated[float, Field(gt=0)] = 1.0
    up_after_s: Annotated[float, Field(ge=1, le=3600)] = 15.0
    down_after_s: Annotated[float, Field(ge=1)] = 300.0


class TenantConfig(Section):
    name: Annotated[Text, Field(max_length=64)]
    keys: Annotated[list[Secret], BeforeValidator(as_list), Field(min_length=1)]
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1.0
    # None for a part in proportion to the weight.
    lease_share: Annotated[float, Field(ge=0, le=1)] | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    regions: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)] | None = None


class Config(Section):
    region: Name = "local"
    regions: RegionsConfig | None = None
    host: Annotated[str, AfterValidator(ip_address)] = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = DEFAULT_PORT
    routers: Annotated[int, Field(ge=1, le=64)] = 1
    max_body_bytes: Size = ByteSize(32 << 20)
    queue: QueueConfig = QueueConfig()
    upkeep: UpkeepConfig = UpkeepConfig()
    autoscale: AutoscaleConfig = AutoscaleConfig()
    min_lease_tokens: Annotated[int, Field(ge=0)] = 512
    tenants: list[TenantConfig] = Field(default_factory=list)
    admin_key: Secret | None = None
    secret: Secret | None = None
    # A Path for SQLite, or PostgreSQL's URL.
    store: Annotated[Path | str, PlainValidator(_store)] = Field(
        default_factory=default_store, repr=False
    )
    keep_responses_days: Annotated[float, Field(gt=0, le=36500)] = 30
    # Empty where all workers join from outside Ray.
    models: list[ModelConfig]

    @property
    def url(self) -> str:
        """Where this machine reaches the router."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return router_url(host, self.port)

    @property
    def trust(self) -> Trust:
        assert self.secret, "whoever deploys fills it in"
        return Trust(self.secret.get_secret_value())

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
    def _regions_agree(self) -> Self:
        check_regions(self)
        return self

    @model_validator(mode="after")
    def _nothing_twice(self) -> Self:
        # Only entries of one model may share names.
        owners: dict[str, object] = {}
        for index, entry in enumerate(self.models):
            names = {"attach": entry.attach, "name": [entry.name], "adapters": entry.adapters}
            for key, written in names.items():
                for position, name in enumerate(filter(None, written)):
                    owner = (key, entry.name or (index, position))
                    if owners.setdefault(name, owner) != owner:
                        raise KeyProblem(f"{name} is listed twice", "models", index, key)
        return self

    @model_validator(mode="after")
    def _groups_of_a_model_agree(self) -> Self:
        labels = set()
        firsts: dict[str, ModelConfig] = {}
        for index, entry in enumerate(self.models):
            if entry.attach:
                continue
            if (label := entry.group or entry.name) in labels:
                hint = "" if entry.group else ". For workers of two kinds, give each a `group`"
                key = "group" if entry.group else "name"
                raise KeyProblem(f"{label} is listed twice{hint}", "models", index, key)
            labels.add(label)
            first = firsts.setdefault(entry.name, entry)
            for key in SHARED_KEYS:
                if getattr(entry, key) != getattr(first, key):
                    raise KeyProblem(
                        f"must be the same for all of {entry.name}", "models", index, key
                    )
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
