"""Engine replies written by hand, since the test engines never reason or call tools."""

import json

from aiohttp import web

USAGE = {
    "prompt_tokens": 40,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 32},
}
DONE = b"data: [DONE]\n\n"


def event(payload):
    return b"data: " + json.dumps(payload).encode() + b"\n\n"


def chunk(finish_reason=None, **delta):
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def stream_of(message, finish_reason, **ending):
    """`message` as vLLM would stream it, three characters at a time."""

    def pieces(text):
        return [text[at : at + 3] for at in range(0, len(text or ""), 3)]

    opening = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
    events = [event(opening | {"usage": USAGE | {"completion_tokens": 0}})]
    events += [chunk(reasoning=piece) for piece in pieces(message.get("reasoning"))]
    events += [chunk(content=piece) for piece in pieces(message.get("content"))]
    for index, call in enumerate(message.get("tool_calls", [])):
        named = call | {"index": index, "function": {"name": call["function"]["name"]}}
        events.append(chunk(tool_calls=[named]))
        for piece in pieces(call["function"]["arguments"]):
            events.append(chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
    events.append(event({"choices": [{"delta": {}, "finish_reason": finish_reason, **ending}]}))
    return b"".join([*events, event({"choices": [], "usage": USAGE}), DONE])


def answers(tap, message, finish_reason="stop", **ending):
    """Makes `message` the engine's answer to every chat."""

    async def handle(request):
        if tap.last_body.get("stream"):
            return web.Response(body=stream_of(message, finish_reason, **ending))
        choice = {"message": message, "finish_reason": finish_reason, **ending}
        return web.json_response({"choices": [choice], "usage": USAGE})

    tap.handlers["/v1/chat/completions"] = handle
