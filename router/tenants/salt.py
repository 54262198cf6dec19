"""The salts that partition the engines' caches."""

import hmac
from hashlib import sha256

import msgspec


def tenant_salt(secret: str, tenant: str) -> str:
    """By name and not by key, so that a tenant keeps its cache when its keys change."""
    return hmac.digest(secret.encode(), tenant.encode(), "sha256").hex()


def derive_salt(tenant_salt: str | None, client_salt: str | None) -> str | None:
    """The salt that the engine and the digests get: a client can only subdivide its tenant's.

    A client's salt never passes as it is, so not even knowing another tenant's salt reaches that
    tenant's cache. The result also keeps within vLLM's limits on a salt's length and characters.
    """
    if tenant_salt is None and client_salt is None:
        return None
    return sha256(msgspec.msgpack.encode((tenant_salt, client_salt))).hexdigest()
