"""How a fleet's processes prove to each other that they know its secret.

The secret determines a certificate authority's key. Each process signs a certificate of its own
with that key and accepts only peers whose certificate has the same signer, over TLS 1.3. So there
is nothing to hand out but the secret, and nothing expires.
"""

import functools
import hashlib
import hmac
import secrets
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_AUTHORITY = "warmroute fleet"
# Every certificate has this name: what counts is who signed it, and not where a peer is.
_MEMBER = "member.warmroute.invalid"
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Trust:
    secret: str = field(repr=False)

    def sign(self, message: bytes) -> str:
        """What only a member can say about `message`."""
        return hmac.new(_seed(self.secret), message, "sha256").hexdigest()

    def listen(self, server: grpc.aio.Server, address: str) -> int:
        """Has a gRPC server accept members at `host:port`. Returns the port."""
        own = _identity(self.secret)
        credentials = grpc.ssl_server_credentials(
            [(own.key, own.certificate)], own.authority, require_client_auth=True
        )
        return server.add_secure_port(address, credentials)

    def channel(self, address: str, options: Sequence[tuple[str, Any]] = ()) -> grpc.aio.Channel:
        named = (*options, ("grpc.ssl_target_name_override", _MEMBER))
        return grpc.aio.secure_channel(address, _channel_credentials(self.secret), named)

    @property
    def server_context(self) -> ssl.SSLContext:
        """For the `ssl` argument of asyncio's `start_server` and `create_server`."""
        return _context(self.secret, ssl.PROTOCOL_TLS_SERVER)

    @property
    def client_context(self) -> ssl.SSLContext:
        """For the `ssl` argument of asyncio's `open_connection` and `create_connection`."""
        return _context(self.secret, ssl.PROTOCOL_TLS_CLIENT)


# Admits no other process, unless that is handed this very object.
PRIVATE = Trust(secrets.token_hex(32))


class _Identity(NamedTuple):
    authority: bytes
    certificate: bytes
    key: bytes


@functools.cache
def _seed(secret: str) -> bytes:
    # Anyone who connects sees a signature, against which a weak secret could be guessed offline.
    return hashlib.scrypt(secret.encode(), salt=_AUTHORITY.encode(), n=1 << 13, r=8, p=1, dklen=31)


@functools.cache
def _identity(secret: str) -> _Identity:
    # gRPC does not offer Ed25519. Any 31 bytes lie below this curve's order.
    signer = ec.derive_private_key(int.from_bytes(_seed(secret)) + 1, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    return _Identity(
        _certify(_AUTHORITY, signer, signer, x509.BasicConstraints(ca=True, path_length=0)),
        _certify(_MEMBER, key, signer, x509.SubjectAlternativeName([x509.DNSName(_MEMBER)])),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _certify(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    draft = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 1, 1),
    )
    signed = draft.add_extension(extension, critical=True).sign(signer, hashes.SHA256())
    return signed.public_bytes(_PEM)


@functools.cache
def _channel_credentials(secret: str) -> grpc.ChannelCredentials:
    own = _identity(secret)
    return grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)


@functools.cache
def _context(secret: str, side: int) -> ssl.SSLContext:
    own = _identity(secret)
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=own.authority.decode())
    # `ssl` reads keys from files only.
    with tempfile.NamedTemporaryFile() as file:
        file.write(own.key + own.certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context
