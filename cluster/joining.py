"""The calls by which a worker outside Ray has any router put it in the directory, or take it out.

They are signed with the fleet's secret, so a worker's host needs no admin key.
"""

import hmac
import re

import msgspec

from warmroute.cluster.directory import Directory
from warmroute.cluster.member import Member, signed_text
from warmroute.cluster.ray_internals import HeadDown
from warmroute.protos.trust import Trust
from warmroute.router.admin.workers import named
from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.routes import Route, Visit

_MEMBERS = msgspec.json.Decoder(list[Member])
_MAX_BODY_BYTES = 1 << 16


def joining_route(directory: Directory, trust: Trust) -> Route:
    async def handle(visit: Visit) -> None:
        path, body = visit.scope["path"], visit.body
        # What is too long cannot match, and costs no more to check.
        signature = f"Bearer {trust.sign(signed_text(path, body[:_MAX_BODY_BYTES]))}".encode()
        is_signed = hmac.compare_digest(visit.headers.get(b"authorization", b""), signature)
        if not is_signed or len(body) > _MAX_BODY_BYTES:
            raise ApiError(401, "The worker's secret is not this fleet's.")
        try:
            for member in decode(_MEMBERS, body):
                if path == "/fleet/leave":
                    await directory.remove(member)
                    continue
                if member not in directory.members:
                    _check_name_is_free(visit.gateway.fleet, member)
                await directory.enter(member)
        except HeadDown:
            raise ApiError(503, "Ray's head is down.", retry_after_s=5) from None
        await visit.respond({})

    return Route("POST", re.compile("/fleet/(join|leave)"), handle, error_body, "anyone")


def _check_name_is_free(fleet: Fleet, member: Member) -> None:
    for pool in fleet.pools.values():
        for view in map(pool.workers.__getitem__, named(pool, [member.name])):
            if view.usable and view.info.url != member.url:
                raise ApiError(409, f"Another worker is named {member.name}. Choose with --name.")
