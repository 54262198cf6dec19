"""Every use of Ray's private API. It is why Ray is pinned to one minor version."""

from collections.abc import Collection
from typing import Any

_HEAD_WAIT_S = 5


def visible_gpu_count() -> int:
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    # Counting TPUs would ask a cloud's metadata server.
    manager, count = ResourceAndLabelSpec._get_current_node_accelerator(None, {"TPU": 0})
    return count if manager and manager.get_resource_name() == "GPU" else 0


def leave_out_ray_services() -> None:
    """Call before `ray.init`, which has no option for any of this."""
    from ray._private import utils
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, this server asks three clouds who we are.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    # One machine has no use for an autoscaler, nor for logs relayed between machines.
    Node.start_monitor = lambda _: None  # type: ignore[method-assign]
    Node.start_log_monitor = lambda _: None  # type: ignore[method-assign]
    # Ray's agent then runs without its metrics exporter and its job server on a fixed port.
    utils.get_dashboard_dependency_error = ImportError


def keep_replica_on_loopback() -> None:
    """Call in a replica's constructor. Its gRPC server for handles binds every interface."""
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(
        server, "127.0.0.1:0"
    )


def proxy_port() -> int | None:
    """Where Serve's proxies listen, if it runs any. They would share it with a router unawares."""
    import ray
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client is not None
    return client.http_config.port if ray.get(client._controller.get_proxies.remote()) else None


class HeadDown(Exception):
    """Ray's head does not answer."""


class HeadTable:
    """The keys under a prefix, in the store of Ray's head. Its coroutines raise HeadDown."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix.encode()

    async def keys(self) -> list[bytes]:
        return [key[len(self._prefix) :] for key in await self._call("keys", self._prefix)]

    async def get(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        found = await self._call("multi_get", [self._prefix + key for key in keys])
        return {key[len(self._prefix) :]: value for key, value in found.items()}

    async def put(self, key: bytes, value: bytes) -> None:
        await self._call("put", self._prefix + key, value, True)

    async def delete(self, key: bytes) -> None:
        await self._call("del", self._prefix + key, False)

    async def _call(self, action: str, *arguments: Any) -> Any:
        from ray.exceptions import RayError
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        call = getattr(internal_kv_get_gcs_client(), f"async_internal_kv_{action}")
        try:
            return await call(*arguments, namespace=b"warmroute", timeout=_HEAD_WAIT_S)
        except (RayError, OSError) as error:
            raise HeadDown from error
