"""Seeded generators of awkward text and of chat requests that use every prompt-shaping field."""

import json

# fmt: off
FRAGMENTS = [
    "hello", "World", "it's", "I'LL", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u2028",
    "\x00", "\x1c", "\x85", "7", "12345", "3.14", "٣٤٥", "é", "e\u0301", "ǅ", "ﬁ", "日本語", "नमस्ते",
    "👩‍👩‍👧", "▁", "...", "{", "}", '{"', '"},{"role":', "\\", "<", "<|", "|>", "<s>", "</s>",
    "<|im_start|>", "<|im_end|>", "<|im_", "<think>", "</think>", "<tool_response>", "{{ 1 }}",
]
# fmt: on


def text(rng, most=12):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, most)))


def content(rng, most=12):
    if rng.random() < 0.7:
        return text(rng, most)
    parts = [{"type": "text", "text": text(rng, most)} for _ in range(rng.randint(0, 3))]
    if parts and rng.random() < 0.3:
        parts[-1]["cache_control"] = {"type": "ephemeral"}
    return parts


def shuffled(rng, mapping):
    return dict(rng.sample(list(mapping.items()), len(mapping)))


def tool(rng, name):
    properties = {
        "query": {"type": "string", "description": text(rng)},
        "count": {"description": "How many", "type": "integer", "maximum": 1e21},
    }
    schema = {"type": "object", "properties": shuffled(rng, properties), "required": ["query"]}
    optional = {"description": text(rng), "strict": True, "unknown": 1, "defer_loading": False}
    function = {"name": name, "parameters": shuffled(rng, schema)}
    function |= {key: value for key, value in optional.items() if rng.random() < 0.6}
    return shuffled(rng, {"type": "function", "function": shuffled(rng, function)})


def tool_call(rng):
    arguments = json.dumps({"query": text(rng), "count": [1.0, None, {"deep": True}]})
    function = {"name": "search", "arguments": rng.choice([arguments] * 5 + ["", "{bad", "[1]"])}
    call = {"id": f"call{rng.randrange(10**5):05}", "type": "function"}
    return shuffled(rng, call | {"function": shuffled(rng, function), "index": 0})


def assistant(rng, most=12):
    message = {"role": "assistant", "content": content(rng, most)}
    if rng.random() < 0.4:
        message[rng.choice(["reasoning", "reasoning_content"])] = text(rng)
    if rng.random() < 0.1:
        message |= {"content": None, "refusal": text(rng), "tool_calls": []}
    return message


def turn(rng, tools, most=12):
    """What follows a user's message, up to and including the next one."""
    messages = []
    while tools and rng.random() < 0.5:
        calls = [tool_call(rng) for _ in range(rng.choice([1, 1, 2]))]
        messages.append(assistant(rng, most) | {"tool_calls": calls})
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": content(rng, most)}
            for call in calls
        ]
    user = {"role": "user", "content": content(rng, most)}
    if rng.random() < 0.1:
        user["name"] = "ada"
    return [*messages, assistant(rng, most), shuffled(rng, user)]


def chat(rng):
    tools = [tool(rng, name) for name in ("search", "fetch")[: rng.choice([0, 0, 1, 2])]]
    opening = rng.choice([[], [], ["system"], ["system"], ["developer"], ["system", "developer"]])
    messages = [{"role": role, "content": content(rng)} for role in [*opening, "user"]]
    if opening and rng.random() < 0.2:
        messages[0]["content"] = "x-anthropic-billing-header: 1" + rng.choice(["", "\nBe brief."])
    for _ in range(rng.randint(0, 3)):
        messages += turn(rng, tools)
    messages = messages[: len(messages) - rng.choice([0, 0, 0, 1, 2])] or messages
    body = {"messages": messages, "tools": tools}
    choices = {
        "tool_choice": ["none", "auto"],
        "reasoning_effort": ["none", "low", "high"],
        "add_generation_prompt": [False],
        "add_special_tokens": [True],
        "documents": [[{"title": "A", "text": text(rng)}]],
        "truncate_prompt_tokens": [-1, 9, 40],
        "truncation_side": ["left", "right"],
        "chat_template_kwargs": [
            {"enable_thinking": False},
            {"enable_thinking": None, "thinking": True, "reasoning_effort": "auto"},
            {"date_string": "1 May 2020", "bos_token": "<s>", "add_generation_prompt": False},
        ],
    }
    body |= {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.15}
    if messages[-1]["role"] == "assistant" and rng.random() < 0.6:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body
