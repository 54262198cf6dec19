"""The configuration of tenants and the store, and `warmroute up` with it."""

import json
import os
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from openai import AuthenticationError, OpenAI

from tests.support.up import log_folder, printed_curl
from warmroute.benchmarks.local_fleet import WARMROUTE, local_fleet
from warmroute.cluster import preflight
from warmroute.cluster.config_loader import load_config
from warmroute.cluster.data_folder import kept_secret
from warmroute.cluster.errors import UserError
from warmroute.cluster.router_settings import tenants_settings

# No output may ever hold this.
MARK = "s3cr3t"
KEY, OTHER_KEY, ADMIN_KEY = (f"{MARK}-{name}-0123456789" for name in ("a", "b", "admin"))
TENANT = f"tenants:\n- name: a\n  keys: {KEY}\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "fleet.yaml").write_text(text)
        return load_config(tmp_path / "fleet.yaml", {"engine": "sim"})

    return load


def test_tenants_are_read_with_secrets_from_the_environment(load, monkeypatch):
    monkeypatch.setenv("KEY_B", OTHER_KEY + "\n")
    monkeypatch.setenv("DATABASE", f"postgres://me:{MARK}@[::1]:5432/db?sslmode=require")
    config = load(
        f"host: 0.0.0.0\nstore: ${{DATABASE}}\nsecret: {MARK * 3}\n{TENANT}  weight: 3\n"
        "- {name: b, keys: [$KEY_B], lease_share: 0, tokens_per_minute: 100_000}"
    )
    assert config.url == "http://127.0.0.1:8000"
    assert config.store == f"postgresql://me:{MARK}@[::1]:5432/db?sslmode=require"
    a, b = tenants_settings(config).tenants
    assert (a.keys, a.weight, a.lease_share, a.tokens_per_minute) == ([KEY], 3, 0.75, None)
    assert (b.keys, b.weight, b.lease_share, b.tokens_per_minute) == ([OTHER_KEY], 1, 0, 100_000)
    assert MARK not in repr(config)


def test_the_store_is_in_the_data_folder_or_beside_the_file(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert load("").store == tmp_path / "data/warmroute/store.db"
    assert load("store: mine.db").store == tmp_path / "mine.db"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("host: '::'\ntenants: []", ":1: host: :: is not a loopback address"),
        (f"host: 192.0.2.1\n{TENANT}", "need an `admin_key`"),
        (f"host: llm.example\n{TENANT}", "is not an IP address"),
        ("tenants:\n- name: a", ":2: tenants[0].keys: Field required"),
        (f"tenants: {KEY}", ":1: tenants: Input should be a valid list"),
        (f"tenants: [{KEY}]", "tenants[0]: expected `key: value` lines"),
        (TENANT.replace(KEY, MARK), ":3: tenants[0].keys[0]: needs at least 16 characters"),
        (TENANT.replace(KEY, f"{KEY}, {OTHER_KEY}"), "Give several keys as a list"),
        (TENANT.replace(KEY, "$NOT_SET"), "the environment variable NOT_SET is not set"),
        (f"{TENANT}- {{name: b, keys: {KEY}}}", ":4: tenants[1].keys: one is also a key of"),
        (f"{TENANT}- {{name: a, keys: {OTHER_KEY}}}", "a is listed twice"),
        (f"{TENANT}admin_key: {KEY}", "one is also `admin_key`"),
        (f"{TENANT}secret: {KEY}", "one is also `secret`"),
        (f"{TENANT}  requests_per_minute: 0", "greater than 0"),
        (f"store: mysql://me:{MARK}@db/x", "give a SQLite file's path, or postgresql://"),
        (f"store: host=db password={MARK}", "give a SQLite file's path, or postgresql://"),
        (f"store: postgresql://me:a@{MARK}@db/x", "write @ as %40"),
        (f"store: postgresql://me:{MARK}/a@db/x", "write @ as %40"),
        ("store: .", "is a folder"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(load, text, problem):
    with pytest.raises(UserError) as caught:
        load(text)
    assert problem in caught.value.message
    assert MARK not in caught.value.message


def test_one_private_secret_is_made_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as threads:
        (secret,) = set(threads.map(lambda _: kept_secret(), range(8)))
    assert kept_secret() == secret
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    assert modes == {"warmroute": 0o700, "secret": 0o600}
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another"))
    assert kept_secret() != secret


def test_a_newer_store_stops_the_start_but_one_that_is_down_does_not(load, tmp_path):
    said = []
    preflight.check_store(load(f"store: postgresql://me:{MARK}@/db?host={tmp_path}"), said.append)
    assert "must wait for the store in PostgreSQL" in said[0]
    assert MARK not in said[0]
    preflight.check_store(config := load("store: store.db"), said.append)
    with closing(sqlite3.connect(config.store)) as database, database:
        database.execute("UPDATE warmroute_version SET version_num = '999'")
    with pytest.raises(UserError, match=r"cannot use the store .*store\.db: a newer warmroute"):
        preflight.check_store(config, said.append)


def test_a_fleet_with_keys_serves_reports_and_logs_none_of_them(tmp_path):
    (config := tmp_path / "fleet.yaml").write_text(f"{TENANT}admin_key: {ADMIN_KEY}")
    with local_fleet(str(config), "--engine", "sim", "--workers", "1", data_home=tmp_path) as fleet:
        curl = printed_curl(fleet.output())
        reply = subprocess.check_output(curl, shell=True, env=os.environ | {"API_KEY": KEY})
        assert json.loads(reply)["choices"]
        with OpenAI(base_url=f"{fleet.url}/v1", api_key=OTHER_KEY, max_retries=0) as client:
            with pytest.raises(AuthenticationError):
                client.models.list()
            (model,) = client.models.list(extra_query={"key": KEY})
            client.api_key = KEY
            id = client.responses.create(model=model.id, input="Hi", max_output_tokens=16).id

        def status(**variables):
            command = [*WARMROUTE, "status", "--port", fleet.url.rpartition(":")[2]]
            return subprocess.run(command, env=os.environ | variables, capture_output=True)

        assert b"Set WARMROUTE_ADMIN_KEY" in status(WARMROUTE_ADMIN_KEY=KEY).stderr
        assert b": ready" in status(WARMROUTE_ADMIN_KEY=ADMIN_KEY).stdout
        # Ray's logs and its head's state are in there too.
        files = [path for path in log_folder(fleet.output()).parent.rglob("*") if path.is_file()]
        assert not [path for path in files if MARK.encode() in path.read_bytes()]
        assert MARK not in fleet.output()
        fleet.router_process().kill()
    assert (tmp_path / "warmroute/secret").exists()
    with closing(sqlite3.connect(tmp_path / "warmroute/store.db")) as database:
        stored = database.execute("SELECT tenant, id FROM warmroute_responses").fetchall()
    assert stored == [("a", id)]
