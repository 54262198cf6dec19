"""Teams alone, over real sockets."""

import asyncio
import random
import ssl
from contextlib import suppress

import pytest

from tests.support.watching import eventually
from warmroute.protos.trust import PRIVATE, Trust
from warmroute.router.team import Team, TeamSettings


@pytest.fixture
async def start(monkeypatch, patient):
    monkeypatch.setattr("warmroute.router.team.team.TICK_S", 0.02)
    started = []

    async def start(count, trust=PRIVATE):
        teams = [Team(trust) for _ in range(count)]
        for team in teams:
            await team.listen(TeamSettings())
        started.extend(teams)
        return teams

    yield start
    for team in started:
        await team.close()


async def settled(teams):
    """The one leader that they come to have."""
    for team in teams:
        team.set_peers([each.address for each in teams])

    def agreed():
        leaders = [team for team in teams if team.leads]
        return (
            len(leaders) == 1
            and len(leaders[0]._followers) == len(teams) - 1
            and all(len(team.peers) == len(teams) - 1 for team in teams)
        )

    await eventually(agreed)
    return next(team for team in teams if team.leads)


def cut(team, others):
    team.set_peers([])
    for other in others:
        other.set_peers([each.address for each in others])
    for wire in team.peers.values():
        wire.close()


async def test_the_eldest_takes_over_and_a_restarted_router_follows_it(start):
    teams = await start(3)
    first = await settled(teams)
    await first.close()
    teams.remove(first)
    assert await settled(teams) is teams[0]
    changes = []
    teams[0].on_change.append(lambda: changes.append(1))
    assert await settled(teams + await start(1)) is teams[0]
    assert not changes


async def test_new_routers_that_meet_each_other_first_still_follow_the_old_one(start):
    (old,), new = await start(1), await start(2)
    await settled(new)
    assert await settled([old, *new]) is old


async def test_a_follower_that_was_cut_off_leads_itself_and_deposes_no_one(start):
    teams = await start(3)
    leader = await settled(teams)
    lone = next(team for team in teams if team is not leader)
    cut(lone, [team for team in teams if team is not lone])
    await eventually(lambda: lone.leads)
    assert await settled(teams) is leader


async def test_a_leader_that_was_cut_off_follows_its_successor(start):
    teams = await start(3)
    old = await settled(teams)
    rest = [team for team in teams if team is not old]
    cut(old, rest)
    new = await settled(rest)
    assert old.leads
    assert await settled(teams) is new


@pytest.mark.parametrize("seed", range(5))
async def test_any_run_of_deaths_cuts_and_starts_ends_with_one_leader(start, seed):
    chance, teams = random.Random(seed), await start(4)
    for _ in range(25):
        team = chance.choice(teams)
        if chance.random() < 0.2:
            teams.remove(team)
            await team.close()
            teams += await start(1)
        elif team.peers and chance.random() < 0.5:
            chance.choice(list(team.peers.values())).close()
        else:
            team.set_peers([each.address for each in chance.sample(teams, chance.randint(0, 4))])
        await asyncio.sleep(chance.choice((0, 0.002, 0.02)))
    await settled(teams)
    for team in teams:
        team.serve("who", lambda team=team: team.address)
    assert len({await team.ask_leader("who") for team in teams}) == 1


async def test_a_router_with_another_secret_is_kept_out_both_ways(start, caplog):
    (ours,), (theirs,) = await start(1), await start(1, Trust("another secret, also long enough"))
    ours.set_peers([theirs.address])
    theirs.set_peers([ours.address])
    await eventually(lambda: caplog.text.count("has another `secret`") == 2)
    assert ours.leads and theirs.leads and not ours.peers and not theirs.peers


@pytest.mark.parametrize("tls", [False, True])
async def test_a_client_without_a_certificate_is_told_nothing_and_not_heard(start, tls):
    (team,), heard = await start(1), []
    team.serve("hi", lambda: heard.append(1))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    host, port = team.address.split(":")
    told = b""
    with suppress(OSError):
        reader, writer = await asyncio.open_connection(host, port, ssl=context if tls else None)
        writer.write(b"\0\0\0\4\x91\xa2hi")
        told = await reader.read()
        writer.close()
    assert b"stance" not in told and not heard
