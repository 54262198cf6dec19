"""The Jinja environment that chat templates are written for."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# None of these can change a value or reach beyond it. `str.format` can, so it is not here.
_HARMLESS: dict[type, frozenset[str]] = {
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"}),
    dict: frozenset({"get", "items", "keys", "values"}),
}
_PLAIN_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0", "length"})
_MARKUP_FILTERS = frozenset({"safe", "e", "escape", "forceescape", "map"})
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

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _ListLoop:
    """Jinja's `loop` for a list, if the template wants nothing of it but its place."""

    __slots__ = ("_items", *_PLAIN_LOOP_ATTRIBUTES)

    def __init__(self, items: list[Any]) -> None:
        self._items, self.length = items, len(items)

    def __iter__(self) -> Iterator[tuple[Any, "_ListLoop"]]:
        for at, item in enumerate(self._items):
            self.index0, self.index = at, at + 1
            self.first, self.last = at == 0, at + 1 == self.length
            yield item, self


def _loop(items: Iterable[Any], undefined: type[Undefined]) -> Iterable[Any]:
    return _ListLoop(items) if type(items) is list else LoopContext(items, undefined)


def _has_plain_loops(template: nodes.Template) -> bool:
    lookups = template.find_all(nodes.Getattr)
    plain = {id(each.node) for each in lookups if each.attr in _PLAIN_LOOP_ATTRIBUTES}
    uses = {id(name) for name in template.find_all(nodes.Name) if name.name == "loop"}
    return uses <= plain and not any(loop.recursive for loop in template.find_all(nodes.For))


class _Compiler(CodeGenerator):
    """Writes the commonest operations in line, and leaves all others to the sandbox."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        # Markup, unlike other text, escapes whatever is added to it.
        filters = {each.name for each in node.find_all(nodes.Filter)}
        autoescapes = node.find(nodes.EvalContextModifier) is not None
        self._has_markup = autoescapes or not filters.isdisjoint(_MARKUP_FILTERS)
        super().visit_Template(node, frame)
        self.writeline("LOOPS = LoopContext, environment.list_loop")
        if _has_plain_loops(node):
            self.writeline("LoopContext = environment.quick_loop")

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        """Text is joined in one step, where each `+` would copy a whole message."""
        terms, rest = [node.right], node.left
        while isinstance(rest, nodes.Add):
            terms, rest = [rest.right, *terms], rest.left
        terms.insert(0, rest)
        has_text = any(isinstance(term, nodes.Const) and type(term.value) is str for term in terms)
        if self._has_markup or len(terms) < 3 or not has_text:
            super().visit_Add(node, frame)
            return
        self.write("''.join((")
        for term in terms:
            self.visit(term, frame)
            self.write(", ")
        self.write("))")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        if name in _PLAIN_LOOP_ATTRIBUTES:
            self._lookup(node, frame, name, f"it.{name}", "in LOOPS")
        elif name in _DICT_ATTRIBUTES or name in _HARMLESS[str]:
            super().visit_Getattr(node, frame)
        else:
            self._lookup(node, frame, name, f"it[{name!r}]", f"is dict and {name!r} in it")

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(key := node.arg.value, str):
            self._lookup(node, frame, key, f"it[{key!r}]", f"is dict and {key!r} in it")
        else:
            super().visit_Getitem(node, frame)

    def _lookup(
        self, node: nodes.Getattr | nodes.Getitem, frame: Frame, key: str, quick: str, test: str
    ) -> None:
        self.write(f"({quick} if type(it := ")
        self.visit(node.node, frame)
        method = "getattr" if isinstance(node, nodes.Getattr) else "getitem"
        self.write(f") {test} else environment.{method}(it, {key!r}))")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, whose checks take most of a render, with shortcuts for harmless cases."""

    code_generator_class = _Compiler
    # nodes.For the code that it writes.
    list_loop, quick_loop = _ListLoop, staticmethod(_loop)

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
