"""The configuration's `regions` section. docs/regions.md describes it."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo

from warmroute.cluster.config_fields import (
    NAME,
    KeyProblem,
    Section,
    Text,
    as_list,
    ip_address,
    path_of,
)
from warmroute.protos.addresses import host_port
from warmroute.router.regions import RegionsSettings

if TYPE_CHECKING:
    from warmroute.cluster.config import Config

_MAX_PEM_BYTES = 1 << 20
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")


def _split(written: Any) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(str(written).strip())
    if not (found and 0 < int(found[2]) < 65536):
        raise ValueError(f"{written} is not a host and a port, such as 10.0.0.5:8443")
    return found[1], int(found[2])


def _address(written: Any) -> str:
    return "{}:{}".format(*_split(written))


def _listen(written: Any) -> str:
    host, port = _split(written)
    return host_port(ip_address(host.strip("[]")), port)


def _pem(written: str, info: ValidationInfo) -> str:
    """The file's text, which then goes wherever the configuration does."""
    path = path_of(written, info)
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_PEM_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if "-----BEGIN " not in text:
        raise ValueError(f"{path} is not a PEM file")
    return text


def _pem_secret(written: SecretStr, info: ValidationInfo) -> SecretStr:
    if "-----BEGIN " in written.get_secret_value():
        raise ValueError("give the path of the key's file, and not the key")
    return SecretStr(_pem(written.get_secret_value(), info))


Pem = Annotated[Text, AfterValidator(_pem)]
Addresses = Annotated[
    list[Annotated[str, BeforeValidator(_address)]], BeforeValidator(as_list), Field(min_length=1)
]


class RegionsConfig(Section):
    listen: Annotated[str, BeforeValidator(_listen)]
    # By region. This one's own may be there too, so that all can have the same list.
    addresses: dict[str, Addresses]
    authority: Pem
    certificate: Pem
    key: Annotated[SecretStr, AfterValidator(_pem_secret)]


def check_regions(config: "Config") -> None:
    """Raises KeyProblem where the section, the tenants and the other keys do not fit together."""
    known = {config.region}
    if config.regions:
        _check_section(config, config.regions)
        known |= config.regions.addresses.keys()
    for index, tenant in enumerate(config.tenants):
        for name in tenant.regions or ():
            if name not in known:
                message = f"there is no region {name}; choose from {', '.join(sorted(known))}"
                raise KeyProblem(message, "tenants", index, "regions")


def regions_settings(config: "Config") -> RegionsSettings | None:
    if (section := config.regions) is None:
        return None
    return RegionsSettings(
        section.listen,
        {name: each for name, each in section.addresses.items() if name != config.region},
        section.authority.encode(),
        section.certificate.encode(),
        section.key.get_secret_value().encode(),
    )


def _check_section(config: "Config", section: RegionsConfig) -> None:
    from warmroute.cluster import region_certificates as certificates

    if "region" not in config.model_fields_set:
        raise KeyProblem("needs `region` beside it, to say which region this is", "regions")
    if config.tenants and "secret" not in config.model_fields_set:
        raise KeyProblem("needs a `secret` beside it, the same in every region", "regions")
    if _split(section.listen)[1] == config.port:
        raise KeyProblem(f"the port {config.port} is the clients'", "regions", "listen")
    spellings = {config.region.lower(): config.region}
    for name in section.addresses:
        if not re.fullmatch(NAME, name):
            message = "a region's name has up to 64 letters, digits, dots, dashes and underscores"
            raise KeyProblem(message, "regions", "addresses", name)
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise KeyProblem(f"differs from {other} only in case", "regions", "addresses", name)
    if len(spellings) == 1:
        raise KeyProblem("names no other region", "regions", "addresses")

    authority, certificate = section.authority.encode(), section.certificate.encode()
    private_key = section.key.get_secret_value().encode()
    checks: dict[str, Callable[[], object]] = {
        "authority": lambda: certificates.read_certificates(authority),
        "certificate": lambda: certificates.check_certificate(
            config.region, certificate, authority
        ),
        "key": lambda: certificates.check_key(certificate, private_key),
    }
    for key, check in checks.items():
        try:
            check()
        except ValueError as error:
            raise KeyProblem(str(error), "regions", key) from None
