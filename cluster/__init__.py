"""Configuration, the `warmroute` command, and the Serve applications."""

from warmroute.protos.addresses import host_port

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 8000
ADMIN_KEY_VARIABLE = "WARMROUTE_ADMIN_KEY"
SECRET_VARIABLE = "WARMROUTE_SECRET"


def router_url(host: str, port: int) -> str:
    return f"http://{host_port(host, port)}"
