"""What a router or an agent says of itself, to be found by a fleet's routers."""

from typing import Literal

import msgspec

RENEW_S = 5.0


class Member(msgspec.Struct, frozen=True):
    role: Literal["router", "agent"]
    # Where routers dial it.
    address: str
    # An agent's engine.
    name: str = ""
    url: str = ""
    # Stands for the configuration that it was started with. Empty for a worker outside Ray.
    version: str = ""


def signed_text(path: str, body: bytes) -> bytes:
    """What a worker outside Ray signs with the fleet's secret, to join or to leave."""
    return path.encode() + b"\n" + body
