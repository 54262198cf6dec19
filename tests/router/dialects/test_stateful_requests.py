"""Reading Responses and Gemini requests."""

import json

import pytest

from warmroute.router.dialects.engine_request import chat_fields
from warmroute.router.dialects.gemini.request import translate
from warmroute.router.dialects.gemini.tools import json_schema
from warmroute.router.dialects.gemini.wire import top_level
from warmroute.router.dialects.responses.items import as_messages, read_items
from warmroute.router.dialects.responses.request import read_request
from warmroute.router.errors import ApiError

SCHEMA = {
    "type": "OBJECT",
    "properties": {
        "type": {"type": "INTEGER", "enum": ["1"], "nullable": True},
        "min_items": {"type": "ARRAY", "min_items": "1", "items": {"ref": "#/defs/A"}},
    },
    "property_ordering": ["min_items", "type"],
    "defs": {"A": {"any_of": [{"type": "STRING", "default": {"type": "KEPT"}}]}},
}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "a"}]},
    "contents": [
        {"parts": [{"inlineData": {"mimeType": "text/plain", "data": "YQ"}}]},
        {"role": "model", "parts": [{"functionCall": {"name": name}} for name in "fgf"]},
        {"parts": [{"functionResponse": {"name": name, "response": {"a": 1}}} for name in "gff"]},
    ],
    "tools": [{"functionDeclarations": [{"name": name, "parameters": SCHEMA} for name in "fgh"]}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f", "g"]}},
    "generationConfig": {
        "responseMimeType": "text/x.enum",
        "responseSchema": {"type": "STRING", "enum": ["a"]},
        "thinkingConfig": {"thinkingLevel": "LOW"},
    },
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"role": "assistant", "content": "a"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "b"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "a"},
    ],
    "tools": [{"type": "function", "name": name, "parameters": {}} for name in "fg"],
    "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "g"}]},
    "text": {"format": {"type": "json_schema", "schema": {}}},
    "prompt_cache_options": {"comparison_response_id": "a"},
}


def from_gemini(body):
    return translate(top_level(body), None).chat


def from_responses(body):
    asked = read_request(body)
    return asked.chat | {"messages": as_messages(None, read_items(asked.input))}


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    value = value.copy()
    value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


@pytest.mark.parametrize(("read", "body"), [(from_gemini, GEMINI), (from_responses, RESPONSES)])
def test_a_wrong_value_anywhere_is_translated_or_refused(read, body):
    wrong = [
        b"null",
        b"1e999",
        b"-1",
        b"true",
        b'""',
        b'"\\ud800"',
        b'"\xff"',
        b"[]",
        b"[[1]]",
        b"{}",
    ]
    wrong += [b'{"items":' * depth + b"{}" + b"}" * depth for depth in (700, 950, 5000)]
    refused = 0
    for path in places(body):
        for value in wrong:
            data = json.dumps(replaced(body, path, "@")).encode().replace(b'"@"', value)
            try:
                chat_fields(read(data), streams=False)
            except ApiError as error:
                assert error.status == 400
                refused += 1
    assert refused > 100


def test_geminis_schema_becomes_json_schema():
    converted = json_schema(SCHEMA, "schema")
    assert list(converted["properties"]) == ["min_items", "type"]
    assert converted == {
        "type": "object",
        "properties": {
            "type": {"anyOf": [{"type": "integer", "enum": [1]}, {"type": "null"}]},
            "min_items": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/A"}},
        },
        "$defs": {"A": {"anyOf": [{"type": "string", "default": {"type": "KEPT"}}]}},
    }


def test_geminis_results_find_their_calls_by_name_and_order():
    chat = from_gemini(json.dumps(GEMINI).encode())
    _, _, said, *results = chat["messages"]
    first, second, third = (call["id"] for call in said["tool_calls"])
    assert [result["tool_call_id"] for result in results] == [second, first, third]
    assert len({first, second, third}) == 3
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["f", "g"]
    assert (chat["tool_choice"], chat["structured_outputs"]) == ("required", {"choice": ["a"]})
    with pytest.raises(ApiError, match="follows no call"):
        from_gemini(json.dumps({"contents": GEMINI["contents"][2]}).encode())


def test_a_responses_request_passes_no_engine_control():
    controls = {"vllm_xargs": {}, "kv_transfer_params": {}, "n": 2, "top_k": 3}
    chat = from_responses(json.dumps(RESPONSES | controls).encode())
    assert chat.keys() & controls.keys() == {"top_k"}
    assert ([tool["function"]["name"] for tool in chat["tools"]], chat["tool_choice"]) == (
        ["g"],
        "auto",
    )
    assert [part["text"] for part in chat["messages"][1]["content"]] == ["a", "b"]
