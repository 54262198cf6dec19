import aiohttp
import psutil

from tests.support.vllm import weightless_settings
from warmroute.protos.heartbeat_pb2 import EXACT
from warmroute.workers.agent import run_agents
from warmroute.workers.guard import key_headers
from warmroute.workers.launcher import run_vllm

KEY = "only-the-routers-know-this"


async def test_vllm_with_a_key_answers_strangers_on_no_route():
    settings = weightless_settings(host="127.0.0.2", api_key=KEY)
    async with run_vllm(settings) as engine, aiohttp.ClientSession(engine.url) as session:
        async with session.get("/openapi.json", headers=key_headers(KEY)) as reply:
            paths = (await reply.json())["paths"]
        assert {"/invocations", "/tokenize", "/v1/completions"} <= paths.keys()
        for path, methods in (paths | {"/metrics": ["get"]}).items():
            for method in methods:
                for key in ("", "wrong"):
                    async with session.request(method, path, headers=key_headers(key)) as reply:
                        assert reply.status == 401, path

        async with run_agents("w", engine.url, api_key=KEY) as (agent,):
            assert (agent.knowledge, agent.info.api_key) == (EXACT, KEY)

        server = psutil.Process(engine.pid)
        assert KEY not in " ".join(server.cmdline())
        connections = [c for p in (server, *server.children(True)) for c in p.net_connections()]
        hosts = [c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN]
        assert [host for host in hosts if not host.endswith("127.0.0.1")] == ["127.0.0.2"]
