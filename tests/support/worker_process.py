"""Sim engines and their agents in a process of their own. Each line from the parent replaces them
with new ones, whose agents' addresses are the answer."""

import json
from contextlib import AsyncExitStack

import uvloop

from tests.support.builtin import sim_engine
from tests.support.router_process import parents_lines
from warmroute.protos.trust import Trust
from warmroute.workers.agent import run_agents
from warmroute.workers.engine.profile import Profile


async def _main():
    async with AsyncExitStack() as stack:
        async for given in parents_lines():
            await stack.aclose()
            addresses, trust = [], Trust(given["secret"])
            for index in range(given["workers"]):
                engine = sim_engine(profile=Profile(**given["profile"]))
                url = await stack.enter_async_context(engine)
                agents = await stack.enter_async_context(run_agents(f"w{index}", url, trust=trust))
                addresses += [agent.address for agent in agents]
            print(json.dumps(addresses), flush=True)


if __name__ == "__main__":
    uvloop.run(_main())
