"""The other regions: forwarding to them, serving for them, and sharing what tenants have stored.

Only what every router needs is here. `regions.py` holds the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warmroute.router.errors import ApiError


@dataclass(frozen=True)
class RegionsSettings:
    # As `host:port`, here and below.
    listen: str
    # Of each other region's routers, to be tried in turn.
    addresses: Mapping[str, Sequence[str]]
    # These three are PEM.
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)


class RegionFailed(Exception):
    """Another region did not serve a request, which this one or a third still may."""

    def __init__(self, region: str, error: ApiError) -> None:
        self.region = region
        self.error = error
