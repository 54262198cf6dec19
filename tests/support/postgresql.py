"""A PostgreSQL server of the tests' own, which listens on a Unix socket only."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.support.up import wait_until

# PostgreSQL refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None
# Not Popen's `user`, with which it forks. gRPC's threads do not always survive that.
_AS_USER = ["setpriv", "--reuid", _USER] if _USER else []


class PostgreSQL:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self._numbers = count()
        initdb = [programs / "initdb", "--no-sync", "-U", "tests", "-A", "trust", "-E", "UTF8"]
        subprocess.run([*_AS_USER, *initdb, "--no-locale", "data"], cwd=folder, check=True)

    def start(self):
        # -F: no syncing, which only a crash of the machine would need.
        command = [self._programs / "postgres", "-D", "data", "-h", "", "-k", self._folder, "-F"]
        self._process = subprocess.Popen([*_AS_USER, *command], cwd=self._folder)

        def answers():
            assert self._process.poll() is None, "PostgreSQL did not start"
            with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
                return True

        wait_until(answers)

    def crash(self):
        """Stops it with no checkpoint, so that it must recover from its log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    @contextmanager
    def frozen(self):
        """Its connections stay open, and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            self._signal(processes, signal.SIGSTOP)
            yield
        finally:
            self._signal(processes, signal.SIGCONT)

    def new_database(self):
        """The URL of an empty one."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://tests@/{database}?host={self._folder}"

    def _signal(self, processes, number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextmanager
def run_postgresql():
    # Debian keeps the server's programs off the path.
    path = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), *os.get_exec_path()]
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(path))):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs PostgreSQL's server programs: `apt-get install postgresql`")
    # Not pytest's folder, which another user cannot enter, and whose path is long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if _USER:
            shutil.chown(folder, _USER)
        server = PostgreSQL(Path(initdb).resolve().parent, folder)
        server.start()
        try:
            yield server
        finally:
            server.crash()
