"""The Jinja environment that chat templates are written for."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Const, Getattr, Getitem, Node, Scope
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# None of these can change a value or reach beyond it. `str.format` can, so it is not here.
_HARMLESS: dict[type, frozenset[str]] = {
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
}
_raw_attribute = object.__getattribute__
_BUILTIN_METHOD = type("".strip)


class Printable(dict[str, Any]):
    """A dict that templates print on every turn. It keeps its JSON, up to a bounded size."""

    GROWTH = 3
    __slots__ = ("_printed", "_room_chars")

    def __init__(self, value: dict[str, Any], source_chars: int) -> None:
        super().__init__(value)
        self._room_chars = self.GROWTH * source_chars
        self._printed: tuple[object, str] | None = None


class _Generation(Extension):
    """`{% generation %}` marks text for training, and prints it unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=line)


class _Compiler(CodeGenerator):
    """Writes the commonest lookups in line, and leaves all others to the sandbox."""

    def visit_Getattr(self, node: Getattr, frame: Frame) -> None:
        name = node.attr
        if name in _HARMLESS[LoopContext]:
            self._lookup(node, frame, name, f"it.{name}", "is LoopContext")
        elif name in _DICT_ATTRIBUTES or name in _HARMLESS[str]:
            super().visit_Getattr(node, frame)
        else:
            self._lookup(node, frame, name, f"it[{name!r}]", f"is dict and {name!r} in it")

    def visit_Getitem(self, node: Getitem, frame: Frame) -> None:
        if isinstance(node.arg, Const) and isinstance(key := node.arg.value, str):
            self._lookup(node, frame, key, f"it[{key!r}]", f"is dict and {key!r} in it")
        else:
            super().visit_Getitem(node, frame)

    def _lookup(
        self, node: Getattr | Getitem, frame: Frame, key: str, quick: str, test: str
    ) -> None:
        self.write(f"({quick} if type(it := ")
        self.visit(node.node, frame)
        method = "getattr" if isinstance(node, Getattr) else "getitem"
        self.write(f") {test} else environment.{method}(it, {key!r}))")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, whose checks take most of a render, with shortcuts for harmless cases."""

    code_generator_class = _Compiler

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is Namespace:
            values = _raw_attribute(obj, "_Namespace__attrs")
            if attribute in values and attribute[0] != "_":
                return values[attribute]
        elif attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        elif kind is dict and attribute not in obj and attribute not in _DICT_ATTRIBUTES:
            return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(obj)
        if kind is Macro or (kind is _BUILTIN_METHOD and type(obj.__self__) in _HARMLESS):
            # The compiler passes these for functions that take the context.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    style = (ensure_ascii, indent, separators, sort_keys)
    printable = isinstance(value, Printable)
    if printable and (printed := value._printed) and printed[0] == style:
        return str(printed[1])
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if printable and len(text) <= value._room_chars:
        value._printed = (style, text)
    return text


SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals["raise_exception"] = _raise_exception
SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
