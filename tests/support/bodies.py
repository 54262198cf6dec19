"""A valid request to each route, with as many of its dialect's fields as fit together."""

from tests.support.builtin import MODEL

MARK = {"cache_control": {"type": "ephemeral", "ttl": "5m"}}
POINT = {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "30m"}}
PICTURE = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
LOOK = {"name": "look", "description": "Looks", "parameters": SCHEMA}
VLLM = {"model": MODEL, "cache_salt": "salt", "priority": 1, "seed": 1, "top_k": 5, "top_p": 0.5}
SWITCH = {"chat_template_kwargs": {"enable_thinking": False}}


def _text(text, kind="text", **more):
    return {"type": kind, "text": text, **more}


CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"city":"A"}'}}
CHAT = {
    **VLLM,
    **SWITCH,
    "messages": [
        {"role": "system", "content": [_text("Be brief.", **MARK)]},
        {"role": "user", "content": [_text("Where?", **POINT), "Tell me."], "name": "ada"},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain", **MARK},
        {"role": "developer", "content": "Be kind."},
    ],
    "tools": [{"type": "function", "function": LOOK, **MARK}],
    "tool_choice": "auto",
    "max_tokens": 5,
    "stop": ["END"],
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "implicit", "ttl": "12h", "prewarm": False},
    "prompt_cache_retention": "24h",
}
MEDIA_CHAT = {
    **VLLM,
    "messages": [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": PICTURE}, "uuid": "u"}],
        },
        {"role": "assistant", "content": [_text("It is")]},
    ],
    "continue_final_message": True,
    "add_generation_prompt": False,
    "max_completion_tokens": 5,
    "min_tokens": 4,
    "documents": [{"title": "A", "text": "B"}],
    "stream": True,
}
COMPLETION = {**VLLM, "prompt": ["Once"], "max_tokens": 5, "stream": True, "stop": "END"}
TOKENS = {"prompt": [[5, 6, 7]], "truncate_prompt_tokens": 2, "truncation_side": "left"}

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
MESSAGES = {
    **VLLM,
    **SWITCH,
    "max_tokens": 5,
    "stream": True,
    "system": [_text("x-anthropic-billing-header: 1\nBe brief.", **MARK)],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "document", "title": "T", "source": {"type": "text", "data": "Doc"}},
                {"type": "search_result", "source": "s", "content": [_text("Found")]},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "tool_use", "id": "c1", "name": "look", "input": {"city": "A"}, **MARK},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": [_text("Rain", **MARK)]}
            ],
        },
        {"role": "system", "content": "Be kind."},
    ],
    "tools": [{"name": "look", "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["END"],
    "diagnostics": {"previous_message_id": "msg_1"},
}
MEDIA_MESSAGES = {**MARK, "max_tokens": 0, "messages": [{"role": "user", "content": [IMAGE]}]}

RESPONSES = {
    **VLLM,
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [_text("Where?", "input_text", **POINT)], "id": "m1"},
        {"type": "reasoning", "summary": [_text("Hm.", "summary_text")]},
        {"type": "message", "role": "assistant", "content": "Let me look."},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "c2", "name": "run", "input": "ls"},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
        {"role": "developer", "content": [{"type": "input_image", "image_url": PICTURE}]},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", **LOOK}]},
        {"type": "custom", "name": "run", "format": {"syntax": "lark", "definition": "start: A"}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "run"}]},
    "text": {"format": {"type": "json_schema", "name": "out", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "user": "ada",
    "max_output_tokens": 5,
    "stream": True,
    "store": True,
    "prompt_cache_options": {"mode": "implicit", "comparison_response_id": "resp_1"},
}
REFERENCE = {"input": [{"type": "item_reference", "id": "msg_1_0"}], "previous_response_id": "a"}

OPENAPI = {
    "type": "OBJECT",
    "nullable": True,
    "propertyOrdering": ["n"],
    "properties": {
        "list": {"type": "ARRAY", "items": {"ref": "#/defs/a"}, "maxItems": "3"},
        "n": {"anyOf": [{"type": "NUMBER", "enum": ["1"]}, {"type": "INTEGER", "enum": ["2"]}]},
    },
    "defs": {"a": {"type": "STRING"}},
}
PREFIX = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [
        {"role": "user", "parts": [{"inlineData": {"mimeType": "text/plain", "data": "SGk"}}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hm.", "thought": True},
                {"functionCall": {"name": "look", "args": {"city": "A"}}},
            ],
        },
        {"parts": [{"functionResponse": {"name": "look", "response": {"output": "Rain"}}}]},
    ],
    "tools": [{"functionDeclarations": [{"name": "look", "parameters": OPENAPI}]}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["look"]}},
}
GENERATE = {
    **PREFIX,
    "generationConfig": {
        "maxOutputTokens": 5,
        "temperature": 0.5,
        "topK": 5.0,
        "stopSequences": ["END"],
        "responseMimeType": "application/json",
        "responseSchema": OPENAPI,
        "thinkingConfig": {"includeThoughts": True, "thinkingBudget": 0, "thinkingLevel": "LOW"},
    },
}
CACHE = {**PREFIX, "model": f"models/{MODEL}", "displayName": "One", "ttl": "60s"}
GEMINI = f"/v1beta/models/{MODEL}"

BODIES = [
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", MEDIA_CHAT),
    ("/v1/completions", COMPLETION),
    ("/v1/completions", TOKENS),
    ("/v1/embeddings", {**VLLM, "input": [{"content": [{"uuid": "u"}]}]}),
    ("/v1/messages", MESSAGES),
    ("/v1/messages", MEDIA_MESSAGES),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/responses", RESPONSES),
    ("/v1/responses", RESPONSES | {"stream": False}),
    ("/v1/responses/input_tokens", REFERENCE),
    (f"{GEMINI}:generateContent", GENERATE),
    (f"{GEMINI}:streamGenerateContent?alt=sse", GENERATE),
    (f"{GEMINI}:countTokens", {"generateContentRequest": GENERATE | {"cachedContent": None}}),
    ("/v1beta/cachedContents", CACHE),
    ("/v1beta/cachedContents", CACHE | {"ttl": None, "expireTime": "2030-01-01T00:00:00Z"}),
]
