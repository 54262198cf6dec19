"""Imports go one way, as docs/architecture.md lists them. Those inside functions count too."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "protos": set(),
    "router": {"protos"},
    "workers": {"protos"},
    "benchmarks": {"protos", "router", "workers"},
    "cluster": {"protos", "router", "workers", "benchmarks"},
}
# None of these gives I/O, a clock or threads.
PURE = {
    *("array", "bisect", "collections", "dataclasses", "enum", "functools", "heapq", "itertools"),
    *("math", "operator", "statistics", "typing", "weakref"),
    *("cachetools", "msgspec", "numpy", "uhashring", "xxhash"),
}


def imports(folder):
    """Each file with the parts of each full name that it imports."""
    found = []
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found += [(path.name, (module + each.name).split(".")) for each in node.names]
    assert found
    return found


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    def is_allowed(name):
        if name[0] == "warmroute":
            return name[1] in {folder, *MAY_IMPORT[folder]}
        return name[0] != "tests" and (name[0] != "ray" or folder == "cluster")

    assert [(file, name) for file, name in imports(folder) if not is_allowed(name)] == []


def test_the_scheduling_core_imports_no_io_and_no_clock():
    def is_allowed(name):
        if name[:2] == ["warmroute", "protos"]:
            return name[2].endswith("_pb2") or name[2] == "digest"
        return name[0] in PURE or name[:3] == ["warmroute", "router", "core"]

    assert [(file, name) for file, name in imports("router/core") if not is_allowed(name)] == []
