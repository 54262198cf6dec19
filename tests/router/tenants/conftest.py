from contextlib import AsyncExitStack

import pytest

from tests.support.fleet import run_fleet
from warmroute.router.tenants import TenantSettings, TenantsSettings


@pytest.fixture
async def keyed_fleet():
    """Starts a router for the tenants `a` and `b`, whose keys are `key-a` and `key-b`."""
    async with AsyncExitStack() as stack:

        async def start(limits_of_a=None, secret="secret", **settings):
            a = TenantSettings("a", ["key-a"], **limits_of_a or {})
            tenants = TenantsSettings([a, TenantSettings("b", ["key-b"])], secret, "key-admin")
            return await stack.enter_async_context(run_fleet(tenants=tenants, **settings))

        yield start
