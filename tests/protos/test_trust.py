import asyncio
import ssl
import subprocess
import sys
from contextlib import suppress

import grpc
import pytest

from warmroute.protos.trust import PRIVATE, Trust

OURS, THEIRS = Trust("the secret of our fleet"), Trust("the secret of another fleet")


async def echo(request, context):
    return request


@pytest.fixture
async def grpc_address():
    server = grpc.aio.server()
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    port = OURS.listen(server, "127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


async def call(channel):
    async with channel:
        return await channel.unary_unary("/Test/Echo")(b"hello", timeout=60)


async def test_a_member_in_another_process_is_answered(grpc_address):
    program = f"""if True:
        import asyncio
        from warmroute.protos.trust import Trust
        async def main():
            async with Trust({OURS.secret!r}).channel({grpc_address!r}) as channel:
                print(await channel.unary_unary("/Test/Echo")(b"hello"))
        asyncio.run(main())"""
    output = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", program])
    assert output.strip() == b"b'hello'"


@pytest.mark.parametrize("connect", [THEIRS.channel, PRIVATE.channel, grpc.aio.insecure_channel])
async def test_grpc_refuses_strangers(grpc_address, connect):
    assert await call(OURS.channel(grpc_address)) == b"hello"
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await call(connect(grpc_address))
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def trusting_anyone(side):
    context = ssl.SSLContext(side)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


async def greeting(server_context, client_context):
    async def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0, ssl=server_context) as server:
        with suppress(OSError):
            address = server.sockets[0].getsockname()
            reader, writer = await asyncio.open_connection(*address, ssl=client_context)
            try:
                return await reader.read()
            finally:
                writer.close()
    return b""


async def test_streams_are_authenticated_in_both_directions():
    assert await greeting(OURS.server_context, OURS.client_context) == b"hello"
    assert await greeting(THEIRS.server_context, OURS.client_context) == b""
    assert await greeting(OURS.server_context, THEIRS.client_context) == b""
    assert await greeting(OURS.server_context, trusting_anyone(ssl.PROTOCOL_TLS_CLIENT)) == b""


def test_the_secret_is_not_shown():
    assert OURS.secret not in repr(OURS)
