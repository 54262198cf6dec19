"""Reads a YAML file into plain data, remembering the line of every key and item.

Scalars stay text and the schema gives them their types, so that YAML's own guesses never apply:
`region: no` is not false, and `port: 0100` is not 64.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from warmroute.cluster.errors import UserError

MAX_BYTES = 256 * 1024
# Aliases can make a small file expand without bound.
MAX_VALUES = 100_000
MAX_DEPTH = 32

KeyPath = tuple[str | int, ...]


@dataclass
class YamlFile:
    path: Path
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    _values: int = 0

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        file = cls(path)
        try:
            with path.open("rb") as stream:
                content = stream.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise UserError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB")
            root = yaml.compose(content, yaml.SafeLoader)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            assert error.problem_mark is not None
            cause = ", ".join(filter(None, [error.context, error.problem]))
            # Text pasted from a web page has these, and they look like spaces.
            before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
            if found:
                line = before.count(b"\n") + 1
                cause += f" (line {line} has a no-break space, which YAML reads as a letter)"
            raise file._error(error.problem_mark.line, f"not valid YAML: {cause}") from None
        except yaml.reader.ReaderError as error:
            raise UserError(f"{path}: not UTF-8 text, at position {error.position}") from None
        except RecursionError:
            raise UserError(f"{path}: nested more than {MAX_DEPTH} levels deep") from None
        file.data = None if root is None else file._convert(root, (), 0)
        return file

    def place(self, key_path: KeyPath) -> str:
        """`FILE:LINE` of a key, or of the nearest enclosing key that the file has."""
        while key_path and key_path not in self.lines:
            key_path = key_path[:-1]
        return f"{self.path}:{self.lines.get(key_path, 0) + 1}"

    def _error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}:{line + 1}: {message}")

    def _convert(self, node: yaml.Node, key_path: KeyPath, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(node.start_mark.line, f"expands to more than {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise self._error(node.start_mark.line, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key_path, depth)
        if isinstance(node, yaml.SequenceNode):
            items = []
            for index, item in enumerate(node.value):
                self.lines[(*key_path, index)] = item.start_mark.line
                items.append(self._convert(item, (*key_path, index), depth + 1))
            return items
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    def _convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath, depth: int) -> Any:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        # Merges go first, so that a key's own line replaces that of the key it overrides.
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(line, "a key must be a plain name")
            if key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._error(line, "<<: only mappings can be merged")
                    merged = self._convert(source, key_path, depth + 1) | merged
            elif key.value in own:
                first = self.lines[(*key_path, key.value)] + 1
                raise self._error(line, f"{key.value}: already set on line {first}; keep one")
            else:
                self.lines[(*key_path, key.value)] = line
                own[key.value] = self._convert(value, (*key_path, key.value), depth + 1)
        return merged | own
