"""Gemini's function declarations and schemas, as a chat's tools and JSON Schema."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.gemini.wire import Object, as_list, read
from warmroute.router.errors import ApiError

# Google writes 64-bit integers as strings.
_COUNTS = {
    spelling: bound + noun
    for bound in ("min", "max")
    for noun in ("Items", "Length", "Properties")
    for spelling in (bound + noun, f"{bound}_{noun.lower()}")
}
_MODES = {"MODE_UNSPECIFIED": None, "AUTO": None, "VALIDATED": None, "NONE": "none"}
_TOOLS: Decoder[list[Object] | Object | None] = Decoder(list[Object] | Object | None)

# Unlike `int` and `float`, these take no fraction for an integer, and nothing that is not finite.
_NUMBERS: dict[str, Decoder[float]] = {
    "integer": Decoder(int, strict=False),
    "number": Decoder(float),
}


class _Declarations(Struct):
    function_declarations: list[Object] | Object | None = None


class _Declaration(Struct):
    name: str
    description: str | None = None
    parameters: Object | None = None
    parameters_json_schema: Object | None = None


class _ToolConfig(Struct):
    function_calling_config: Object | None = None


class _Calling(Struct):
    mode: str = "AUTO"
    allowed_function_names: list[str] | None = None


def json_schema(schema: Object, name: str) -> Object:
    """`schema` is in Gemini's subset of OpenAPI."""
    try:
        return _converted(schema)
    except (AttributeError, TypeError, ValueError):
        raise ApiError(400, f"`{name}` is not a valid schema.") from None
    except RecursionError:
        raise ApiError(400, f"`{name}` is nested too deeply.") from None


def _converted(schema: Object) -> Object:
    result: Object = {}
    # The SDK sorts keys. Elsewhere `type` comes first, and equal tools should give equal tokens.
    if (kind := schema.get("type", "TYPE_UNSPECIFIED")) != "TYPE_UNSPECIFIED":
        result["type"] = kind.lower()
    for key, value in schema.items():
        match key:
            case "properties":
                order = schema.get("propertyOrdering") or schema.get("property_ordering") or ()
                declared = value.keys()
                ordered = {name: None for name in order if name in declared} | value
                result[key] = {name: _converted(each) for name, each in ordered.items()}
            case "items":
                result[key] = _converted(value)
            case "anyOf" | "any_of":
                result["anyOf"] = [_converted(each) for each in value]
            case "additionalProperties" | "additional_properties":
                closed = isinstance(value, bool)
                result["additionalProperties"] = value if closed else _converted(value)
            case "defs":
                result["$defs"] = {name: _converted(each) for name, each in value.items()}
            case "ref":
                result["$ref"] = value.replace("#/defs/", "#/$defs/")
            case "type" | "nullable" | "propertyOrdering" | "property_ordering":
                pass
            case _ if key in _COUNTS:
                result[_COUNTS[key]] = _NUMBERS["integer"].decode(str(value))
            case _:
                result[key] = value
    # Gemini's enums hold only strings, whatever the type.
    if "enum" in result and result.get("type") in _NUMBERS:
        result["enum"] = [_NUMBERS[result["type"]].decode(str(each)) for each in result["enum"]]
    return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") else result


def tool_fields(tools: Raw | None, config: Raw | None) -> Object:
    """A chat's `tools` and `tool_choice`."""
    given_tools: list[Object] = as_list(decode(_TOOLS, tools, "tools")) if tools else []
    functions = [
        _function(read(_Declaration, declaration, "functionDeclarations"))
        for tool in given_tools
        for declaration in _declarations(tool)
    ]
    if not functions:
        return {}
    choice: Any = None
    if config:
        given = read(_ToolConfig, config, "toolConfig").function_calling_config
        calling = read(_Calling, given, "functionCallingConfig")
        functions, choice = _restricted(functions, calling)
    wrapped = [{"type": "function", "function": function} for function in functions]
    return {"tools": wrapped, "tool_choice": choice}


def _restricted(functions: list[Object], calling: _Calling) -> tuple[list[Object], Any]:
    mode, allowed = calling.mode.upper(), set(calling.allowed_function_names or ())
    if mode != "ANY" and mode not in _MODES:
        raise ApiError(400, "`functionCallingConfig.mode` must be AUTO, ANY, NONE or VALIDATED.")
    if unknown := allowed - {function["name"] for function in functions}:
        raise ApiError(400, f"`allowedFunctionNames` has `{min(unknown)}`, which is not declared.")
    if mode == "ANY" and len(allowed) == 1:
        return functions, {"type": "function", "function": {"name": allowed.pop()}}
    if allowed:
        # An engine can be held to one tool or to all that it is shown, and nothing in between.
        functions = [function for function in functions if function["name"] in allowed]
    return functions, _MODES.get(mode, "required")


def _declarations(tool: Object) -> list[Object]:
    for key, value in tool.items():
        if key not in ("functionDeclarations", "function_declarations") and value is not None:
            raise ApiError(400, f"The tool `{key}` runs at Google. Only functions are served.")
    return as_list(read(_Declarations, tool, "tools").function_declarations)


def _function(declared: _Declaration) -> Object:
    parameters = declared.parameters_json_schema
    if declared.parameters is not None:
        parameters = json_schema(declared.parameters, f"{declared.name}.parameters")
    return {"name": declared.name, "description": declared.description, "parameters": parameters}
