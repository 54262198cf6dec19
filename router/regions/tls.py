"""Mutual TLS between regions, where a certificate names its region and not an address."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509

from warmroute.router.regions import RegionsSettings

_DOMAIN = ".region.warmroute.internal"
# HTTP/2 would otherwise spend round trips on opening its window to a long prompt.
_WINDOW = ("grpc.http2.lookahead_bytes", 4 << 20)
_CHANNEL_OPTIONS = (
    _WINDOW,
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # gRPC would keep a copy of each prompt in order to send it again.
    ("grpc.enable_retries", 0),
    # Each channel has a connection of its own, and inherits no other's backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
_SERVER_OPTIONS = (
    _WINDOW,
    # A caller that is cut off cannot say so, and its requests would go on being computed.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
)


def certified_name(region: str) -> str:
    """The DNS name that the region's certificate must have. It is never looked up."""
    return region.lower() + _DOMAIN


def open_channel(settings: RegionsSettings, region: str, address: str) -> grpc.aio.Channel:
    credentials = grpc.ssl_channel_credentials(
        settings.authority, settings.key, settings.certificate
    )
    named = ("grpc.ssl_target_name_override", certified_name(region))
    return grpc.aio.secure_channel(address, credentials, (*_CHANNEL_OPTIONS, named))


def new_server(settings: RegionsSettings, max_message_bytes: int) -> grpc.aio.Server:
    """Routers on one machine share the port."""
    limit = ("grpc.max_receive_message_length", min(max_message_bytes, 2**31 - 1))
    server = grpc.aio.server(options=(*_SERVER_OPTIONS, limit))
    credentials = grpc.ssl_server_credentials(
        [(settings.key, settings.certificate)], settings.authority, require_client_auth=True
    )
    server.add_secure_port(settings.listen, credentials)
    return server


def caller_among(context: grpc.aio.ServicerContext[Any, Any], known: Collection[str]) -> str | None:
    names = {name.lower() for name in context.peer_identities() or ()}
    return next((region for region in known if certified_name(region).encode() in names), None)


def validity(settings: RegionsSettings) -> tuple[datetime, datetime]:
    """When this region's certificate and an authority both hold."""
    own = x509.load_pem_x509_certificates(settings.certificate)[0]
    ends = [
        each.not_valid_after_utc for each in x509.load_pem_x509_certificates(settings.authority)
    ]
    return own.not_valid_before_utc, min(own.not_valid_after_utc, max(ends))


def date_problem(settings: RegionsSettings) -> str | None:
    (start, end), now = validity(settings), datetime.now(UTC)
    if now < start:
        return f"this region's certificate is not valid until {start:%Y-%m-%d %H:%M} UTC"
    if now > end:
        return f"this region's certificate, or its authority, expired on {end:%Y-%m-%d %H:%M} UTC"
    return None
