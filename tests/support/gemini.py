"""Gemini's SDK, pointed at a fleet."""

from google import genai


def gemini_client(fleet, key="any", version=None):
    """The SDK's asynchronous client, which closes with the fleet."""
    options = {"base_url": fleet.url, "api_version": version, "retry_options": {"attempts": 1}}
    client = genai.Client(api_key=key, http_options=options)
    fleet.stack.callback(client.close)
    fleet.stack.push_async_callback(client.aio.aclose)
    return client.aio
