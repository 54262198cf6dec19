"""Finds the highest speed at which any of some policies keeps 90% of requests in SLO.

Speeds lie on a ladder whose rungs are about 3% apart. Only the policy in the lead is searched. The
others each get one run on the rung where it failed, and drop out unless they pass. This assumes
that a policy which fails at one speed fails at all higher ones.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from warmroute.benchmarks.results import Summary

KNEE_IN_SLO = 0.9
KNEE_MULTIPLES = (0.5, 1.0, 1.25)
_RUNGS_PER_DOUBLING = 24
# The search gives up this many rungs from speed 1: 1,024 times slower or faster.
_REACH = 10 * _RUNGS_PER_DOUBLING

# Takes a policy, a speed and a least share in SLO. Gives None if the run falls short of it.
Run = Callable[[str, float, float], Awaitable[Summary | None]]


@dataclass(frozen=True, slots=True)
class Knee:
    policy: str
    speed: float


async def find_knee(run: Run, policies: Sequence[str]) -> Knee | None:
    """None if every policy fails however slow the load, or one passes however fast."""
    lowest, highest = -_REACH, _REACH

    async def passing(field: Sequence[str], rung: int) -> list[str]:
        """Those that pass, with the most room to spare first."""
        runs = await asyncio.gather(*(run(policy, _speed(rung), KNEE_IN_SLO) for policy in field))
        passed = sorted(filter(None, runs), key=lambda s: (-s.in_slo, s.ttft_mean_s))
        return [summary.policy for summary in passed]

    async def climb(policy: str, passed: int, failed: int | None, stride: int) -> int:
        """The last rung that `policy` passes."""
        while failed is None or failed - passed > 1:
            rung = min(passed + stride, highest) if failed is None else (passed + failed) // 2
            if rung == passed:
                break
            if await passing([policy], rung):
                passed, stride = rung, min(2 * stride, _RUNGS_PER_DOUBLING)
            else:
                failed = rung
        return passed

    # One policy finds the neighbourhood cheaply. The whole field runs only if it finds nothing.
    leader, rivals = policies[0], list(policies[1:])
    rung, failed = 0, None
    while rung >= lowest and not await passing([leader], rung):
        rung, failed = rung - _RUNGS_PER_DOUBLING, rung
    rung = await climb(leader, rung, failed, _RUNGS_PER_DOUBLING) if rung >= lowest else lowest - 1
    while rung < highest and (rivals := await passing(rivals, rung + 1)):
        leader = rivals.pop(0)
        rung = await climb(leader, rung + 1, None, stride=2)
    return Knee(leader, _speed(rung)) if lowest <= rung < highest else None


def _speed(rung: int) -> float:
    return float(f"{2 ** (rung / _RUNGS_PER_DOUBLING):.3g}")
