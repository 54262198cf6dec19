import asyncio
import copy
import functools

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.model_folders import model_folder
from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.prompt import PromptReader
from warmroute.router.prompt.request import as_fields


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: model_folder(family, tmp_path_factory.mktemp(family)))


class Vllm:
    """vLLM's own request validation and renderer, in this process."""

    context_tokens = 2048

    def __init__(self, folder):
        from vllm.config import DeviceConfig, ModelConfig, VllmConfig
        from vllm.renderers.online_renderer import OnlineRenderer
        from vllm.renderers.registry import renderer_from_config

        model = ModelConfig(folder, max_model_len=self.context_tokens)
        self._renderer = renderer_from_config(
            VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))
        )
        self._online = OnlineRenderer(
            model, self._renderer, request_logger=None, enable_auto_tools=True
        )

    def configure(self, exclude_tools_when_tool_choice_none=False, **settings):
        from vllm.renderers.types import ChatTemplateConfig

        self._renderer.chat_template_config = ChatTemplateConfig(**settings)
        self._online.exclude_tools_when_tool_choice_none = exclude_tools_when_tool_choice_none

    async def tokens(self, body):
        """None if vLLM refuses the request."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest
        from vllm.exceptions import VLLMValidationError

        body = copy.deepcopy(body)
        try:
            if "messages" in body:
                _, inputs = await self._online.render_chat(ChatCompletionRequest(**body))
            else:
                inputs = await self._online.render_completion(CompletionRequest(**body))
        except (ValueError, VLLMValidationError):
            return None
        return inputs[0]["prompt_token_ids"]


@pytest.fixture(scope="session")
def vllm_of(folder_of):
    return functools.cache(lambda family: Vllm(folder_of(family)))


@pytest.fixture
async def serve():
    """Starts a stand-in engine that answers only the given POST routes, and gives its URL."""
    servers = []

    async def start(routes):
        app = web.Application(client_max_size=64 << 20)
        app.add_routes([web.post(path, handler) for path, handler in routes.items()])
        servers.append(TestServer(app, host="127.0.0.1"))
        await servers[-1].start_server()
        return str(servers[-1].make_url(""))

    yield start
    await asyncio.gather(*(server.close() for server in servers))


@pytest.fixture
async def open_reader(serve, folder_of):
    """Gives `read(body)`. With no `url`, the engine has no way to render, so all work is local."""
    async with aiohttp.ClientSession() as session:

        async def open_(
            url=None, source=None, template=None, model="m", context_tokens=1 << 17, api_key=""
        ):
            worker = WorkerInfo(
                url=await serve({}) if url is None else url,
                api_key=api_key,
                models=[model],
                model_source=source or folder_of("smollm2"),
                context_tokens=context_tokens,
            )
            reader = await PromptReader.open(worker, session, template)

            async def read(body=None, seed=1, sizes=(16,), fields=None, url=worker.url, markers=()):
                fields = fields or as_fields(body)
                kind = "chat" if "messages" in fields else "completion"
                return await reader.read(kind, fields, seed, sizes, url, markers, api_key)

            return read

        yield open_
