"""An engine that has vLLM's routes and sockets, but says only what a test tells it to."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from unittest import mock

import zmq.asyncio
from aiohttp import web

from warmroute.protos import digest
from warmroute.workers.engine.publisher import Publisher
from warmroute.workers.events import BlockRemoved, BlockStored
from warmroute.workers.tasks import cancel

MODEL = "scripted"
BLOCK_SIZE = 4


def tokens(*texts):
    """A block of tokens for each number."""
    return [text for text in texts for _ in range(BLOCK_SIZE)]


def digests(*texts, adapter=None, salt=None):
    return digest.chain(digest.seed(MODEL, adapter, salt), tokens(*texts), BLOCK_SIZE)


def stored(*hashes, parent=None, texts=None, **fields):
    """A store of blocks whose texts are their hashes, unless `texts` are given."""
    return BlockStored(list(hashes), parent, tokens(*(texts or hashes)), BLOCK_SIZE, **fields)


def removed(*hashes, **fields):
    return BlockRemoved(list(hashes), **fields)


class ScriptedEngine:
    def __init__(self, folders, replay_batches):
        self.url = ""
        self.healthy = True
        self.adapters = []
        self.config = {"block_size": BLOCK_SIZE, "num_gpu_blocks": 101 * len(folders)}
        self.running = 0
        self._folders = folders
        self._replay_batches = replay_batches

    def start(self):
        """Opens its sockets, always at the same addresses."""
        self._context = zmq.asyncio.Context()
        self.ranks = [Publisher(self._context, f, self._replay_batches) for f in self._folders]
        self._replays = [asyncio.create_task(rank.serve_replays()) for rank in self.ranks]
        self.sources = {
            number: {"endpoint": rank.endpoint, "replay_endpoint": rank.replay_endpoint}
            for number, rank in enumerate(self.ranks)
        }

    async def stop(self):
        for task in self._replays:
            await cancel(task)
        self._context.destroy(linger=0)

    def publish(self, *events, rank=0):
        self.ranks[rank].publish(events)

    def publish_unheard(self, *events):
        """The batch reaches only the replay buffer."""
        with mock.patch.object(self.ranks[0], "_live"):
            self.publish(*events)

    async def answer(self, request):
        match request.path:
            case "/health":
                return web.Response(status=200 if self.healthy else 503)
            case "/v1/models":
                cards = [{"id": n, "root": "hub/x", "max_model_len": 99} for n in (MODEL, "alias")]
                cards += [{"id": name, "parent": MODEL} for name in self.adapters]
                return web.json_response({"data": cards})
            case "/kv_event_sources" if self.sources is not None:
                return web.json_response(self.sources)
            case "/metrics":
                return web.Response(text="".join(map(self._metrics, range(len(self.ranks)))))
        raise web.HTTPNotFound

    def _metrics(self, rank):
        labels = "".join(f'{name}="{value}",' for name, value in self.config.items())
        config = f'vllm:cache_config_info{{{labels}engine="{rank}"}} 1.0\n' if labels else ""
        return f'{config}vllm:num_requests_running{{engine="{rank}"}} {self.running + rank}\n'


@asynccontextmanager
async def scripted_engine(ranks=1, replay_batches=100):
    with tempfile.TemporaryDirectory() as root:
        engine = ScriptedEngine([tempfile.mkdtemp(dir=root) for _ in range(ranks)], replay_batches)
        engine.start()
        server = web.ServerRunner(web.Server(engine.answer))
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        engine.url = f"http://127.0.0.1:{server.addresses[0][1]}"
        try:
            yield engine
        finally:
            await server.cleanup()
            await engine.stop()
