"""The log files of the router and the workers, and how the command follows them."""

import logging
from collections.abc import Iterator
from logging.handlers import RotatingFileHandler
from pathlib import Path

_MAX_FILE_BYTES = 16 << 20
_ALERT_LEVELS = ("WARNING", "ERROR", "CRITICAL")


class _EveryLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S')} {record.levelname} "
        return "\n".join(prefix + line for line in super().format(record).splitlines())


def write_to(folder: Path | None, name: str) -> None:
    """Sends this process's warmroute log to the file with this name, or else to stderr."""
    handler: logging.Handler = logging.StreamHandler()
    if folder:
        handler = RotatingFileHandler(folder / f"{name}.log", "a", _MAX_FILE_BYTES, 1, "utf-8")
    handler.setFormatter(_EveryLine())
    logger = logging.getLogger("warmroute")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class LogFollower:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        # The newest line of each log that was no alert, by the log's name.
        self.latest: dict[str, str] = {}

    def new_alerts(self) -> Iterator[str]:
        """The warnings and errors written since the last call."""
        for path in sorted(self._folder.glob("*.log")):
            for line in self._new_lines(path):
                level, _, message = line.partition(" ")[2].partition(" ")
                if level in _ALERT_LEVELS:
                    yield f"{path.stem}: {message}"
                else:
                    self.latest[path.stem] = message

    def _new_lines(self, path: Path) -> list[str]:
        try:
            with path.open("rb") as file:
                offset = self._offsets.get(path, 0)
                # A file that has shrunk was rotated.
                file.seek(offset if offset <= path.stat().st_size else 0)
                whole, newline, partial = file.read().rpartition(b"\n")
                self._offsets[path] = file.tell() - len(partial)
        except FileNotFoundError:
            return []
        return (whole + newline).decode(errors="replace").splitlines()
