"""Whether vLLM gives a template each message's content as a string or as a list of parts.

It gives parts if the template visibly loops over a message's content. To get the same tokens, this
must be fooled by the same templates as vLLM's detection is.
"""

from collections.abc import Iterator

from jinja2 import nodes


def takes_parts(template: nodes.Template) -> bool:
    loops = list(template.find_all(nodes.For))
    lists = _message_lists(template)
    contents = set()
    for loop in loops:
        if _path(loop.iter) in lists:
            if not isinstance(loop.target, nodes.Name):
                return False
            contents.add(f"{loop.target.name}.content")

    # The names that hold content where each loop stands, by the loop's identity.
    local_names = {id(loop): {"content"} for loop in loops}
    for macro in template.find_all(nodes.Macro):
        parameters = {name for name, value in _arguments(template, macro) if value in contents}
        local_names |= {id(loop): parameters for loop in macro.find_all(nodes.For)}

    for loop in loops:
        named = isinstance(loop.iter, nodes.Name) and loop.iter.name in local_names[id(loop)]
        if named or _path(loop.iter, subscripts=True) in contents:
            return isinstance(loop.target, nodes.Name)
    return False


def _path(node: nodes.Node | None, subscripts: bool = False) -> str | None:
    """The dotted name that an expression reads, looking through filters and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _path(node.node, subscripts)
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr(node=nodes.Name() | nodes.Getattr()):
            return f"{_path(node.node)}.{node.attr}"
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=key)) if subscripts:
            return f"{name}.{key}"
    return None


def _message_lists(template: nodes.Template) -> set[str | None]:
    """`messages`, and every name that it is assigned to."""
    flows: list[tuple[str | None, str | None]] = []
    for assignment in template.find_all(nodes.Assign):
        target = _path(assignment.target)
        match assignment.node:
            case nodes.Call(node=nodes.Name(name="namespace"), kwargs=members):
                flows += [(_path(each.value), f"{target}.{each.key}") for each in members]
            case value if target:
                flows.append((_path(value), target))
    names: set[str | None] = {"messages"}
    while more := {target for source, target in flows if source in names} - names:
        names |= more
    return names


def _arguments(template: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, str | None]]:
    """Each parameter of `macro`, with what some call passes for it."""
    names = [parameter.name for parameter in macro.args]
    for call in template.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            passed = dict(zip(names, call.args, strict=False))
            passed |= {each.key: each.value for each in call.kwargs if each.key in names}
            yield from ((name, _path(value, subscripts=True)) for name, value in passed.items())
