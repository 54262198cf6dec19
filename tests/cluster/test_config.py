import codecs
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from warmroute.cluster import DEFAULT_MODEL, machine
from warmroute.cluster.config import Config
from warmroute.cluster.config_loader import load_config
from warmroute.cluster.config_models import ModelConfig
from warmroute.cluster.engines import vllm_settings
from warmroute.cluster.errors import UserError
from warmroute.cluster.roster import Roster

FULL = """\
region: eu-west
port: 9000
max_body_bytes: 8 MiB
queue:
  max_wait_s: 30
upkeep:
  enabled: off
  lease_share: 0.25
models:
  - model: ./base
    name: chat
    engine: vllm
    workers: 3
    tensor_parallel: 2
    adapters:
      sql: lora
    chat_template: chat.jinja
    cache_tokens: 4096
    kv_transfer: true
    vllm_args: --dtype half
  - engine: sim
    profile:
      step_s: 1e-3
  - attach:
      - localhost:8001/v1/
"""


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    def have(count):
        monkeypatch.setattr(machine, "gpu_count", lambda: count)

    have(0)
    return have


@pytest.fixture
def load(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "lora").mkdir()
    (tmp_path / "chat.jinja").write_bytes(codecs.BOM_UTF8 + b"{{ messages }}\r\n")

    def load(content, **flags):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, flags)

    return load


def test_every_kind_of_key_is_read_and_paths_start_from_the_file(load, tmp_path, gpus):
    gpus(8)
    config = load(FULL)
    assert (config.region, config.url) == ("eu-west", "http://127.0.0.1:9000")
    assert (config.max_body_bytes, config.queue.max_wait_s) == (8 << 20, 30)
    assert config.upkeep.model_dump() == {"enabled": False, "lease_share": 0.25, "time_share": 0.1}
    chat, sim, attached = config.models
    assert (chat.workers, chat.gpus) == (3, 2)
    launched = vllm_settings(chat)
    assert (launched.model, launched.served_names) == (str(tmp_path / "base"), ["chat"])
    assert launched.tensor_parallel_size == 2 and launched.kv_transfer
    assert launched.adapters == {"sql": str(tmp_path / "lora")}
    assert launched.chat_template == "{{ messages }}\n"
    assert " ".join(launched.extra_arguments) == (
        "--block-size 16 --num-gpu-blocks-override 257 --dtype half"
    )
    assert (sim.model, sim.workers, sim.profile.step_s) == (DEFAULT_MODEL, 2, 0.001)
    assert (attached.attach, attached.workers) == (["http://localhost:8001"], 0)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FULL.encode(),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        FULL.replace("\n", "  \n\n"),
        FULL.replace("engine: vllm", "engine: vLLM").replace("9000", "'09000'"),
        f"---\n# A comment\n{FULL}host:\n",
    ],
    ids=["bom", "utf-16", "crlf", "blank-lines", "spelling", "empty-key"],
)
def test_a_file_as_people_save_it_means_the_same(load, saved):
    assert load(saved) == load(FULL)


def test_yaml_does_not_guess_types(load):
    config = load("region: no\nmodels:\n- {engine: vllm, name: 1.10, vllm_args: [--seed, 010]}")
    assert (config.region, config.models[0].name) == ("no", "1.10")
    assert config.models[0].vllm_args == ["--seed", "010"]


def test_scaling_one_model_does_not_rename_anothers_workers(load):
    config = load("models:\n- {name: a/m, engine: sim}\n- {name: b/m, engine: sim}\n- attach: h:1")
    assert list(Roster().workers(config)) == ["m-0", "m-1", "m.1-0", "m.1-1", "h:1"]
    assert list(Roster(scaled={"m": (2, 1)}).workers(config)) == ["m-0", "m.1-0", "m.1-1", "h:1"]


def test_merge_keys_share_settings(load):
    config = load("models:\n- &a {name: a, engine: sim, workers: 5}\n- {<<: *a, name: b}")
    assert [(entry.name, entry.workers) for entry in config.models] == [("a", 5), ("b", 5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nprot: 1", ":2: prot: unknown key; did you mean `port`?"),
        ("Port: 1", ":1: Port: unknown key; did you mean `port`?"),
        ("region:\xa0a\nport: 1", "line 1 has a no-break space"),
        ("port: 1\n\nport: 2", ":3: port: already set on line 1"),
        ("\nworkers: 2", ":2: workers: belongs in an entry of the `models` list"),
        ("port: 70000", ":1: port: Input should be less than or equal to 65535, not '70000'"),
        ("host: 0.0.0.0", ":1: host: 0.0.0.0 is not a loopback address"),
        ("region: 'a\n\n b'", ":1: region: String should match"),
        ("queue:\n  max_wait_s: .nan", ":2: queue.max_wait_s: Input should be a valid number"),
        ("upkeep:\n  lease_share: 50", ":2: upkeep.lease_share: Input should be less than"),
        ("routers: 0", ":1: routers: Input should be greater"),
        ("models:\n- {workers: 3, max_workers: 2}", "max_workers: must be at least `workers`, 3"),
        ("models:\n- resources: {GPU: 1}", ":2: models[0].resources.GPU: is not a custom"),
        ("models:\n- api_key: k", ":2: models[0].api_key: applies only to attached"),
        ("models:\n- {name: a, group: g}\n- {name: b, group: g}", "group: g is listed twice"),
        ("models:\n- name: a\n- {name: a, group: g, model: b}", "model: must be the same for all"),
        ("models:\n- engine: sim\n  worker: 2", ":3: models[0].worker: unknown key; did you mean"),
        ("models:\n- name: a\n- workers: 0", ":3: models[1].workers: Input should be greater"),
        ("models:\n- name: a\n- name: a", ":3: models[1].name: a is listed twice"),
        ("models:\n- model: ./gone", ":2: models[0].model: there is no folder"),
        ("models:\n- chat_template: gone", ":2: models[0].chat_template: cannot read"),
        ("models:\n- chat_template: fleet.yaml", "fleet.yaml is not a Jinja template"),
        ("models:\n- engine: sim\n  gpus: 1", ":3: models[0].gpus: applies to the vllm engine"),
        ("models:\n- attach: h:1\n  workers: 2", ":3: models[0].workers: does not apply"),
        ("models:\n- attach: [h:1, 'http://H:1/v1']", "attach: http://h:1 is listed twice"),
        ("models:\n- attach:\n  - h:1\n  - ftp://h", ":4: models[0].attach[1]: 'ftp://h' is not"),
        ("models:\n- profile:\n    step: 1", ":3: models[0].profile.step: unknown key; did you"),
        ("models:\n- profile:\n    step_s: -1", ":3: models[0].profile.step_s: Input should"),
        ("models:\n- vllm_args:\n  - --x\n  - --block_size=8", ":4: models[0].vllm_args[1]: warm"),
        ("models:\n- {engine: vllm, gpus: 1, tensor_parallel: 2}", "gpus: must be at least"),
        ("- port: 1", ":1: expected `key: value` lines"),
        ("queue:\n\tmax_wait_s: 1", ":2: not valid YAML"),
        (b"region: \xe9", "not UTF-8 text"),
    ],
)
def test_errors_name_the_line_and_the_key(load, content, message):
    with pytest.raises(UserError) as raised:
        load(content)
    assert message in raised.value.message
    assert "fleet.yaml" in raised.value.message


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOMB, "expands to more than"),
        ("a: &a [*a]", "nested more than"),
        ("a: &a {<<: *a}", "nested more than"),
        ("a: " + "[" * 5000, "nested more than"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=["aliases", "cycle", "merge-cycle", "depth", "size"],
)
def test_a_file_past_a_limit_is_refused(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_flags_override_the_file(load):
    config = load(FULL.replace("./base", "org/base"), engine="sim", workers=1, port=9100)
    assert config.port == 9100
    assert [(entry.engine, entry.workers) for entry in config.models] == [
        ("sim", 1),
        ("sim", 1),
        (None, 0),
    ]
    (entry,) = load("models:\n- {workers: 3, chat_template: chat.jinja}", attach=["h:1"]).models
    assert (entry.attach, entry.chat_template) == (["http://h:1"], "{{ messages }}\n")


def test_paths_in_flags_start_from_the_working_folder(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "base")
    (tmp_path / "base/chat.jinja").write_text("{{ other }}")
    (entry,) = load("", chat_template="chat.jinja", model="../lora").models
    assert (entry.chat_template, entry.model) == ("{{ other }}", str(tmp_path / "lora"))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", {"workers": 0}, "--workers: Input should be greater"),
        ("", {"port": 0}, "--port: Input should be greater"),
        ("", {"model": "./gone"}, "--model: there is no folder"),
        ("", {"attach": ["h:1"], "engine": "sim"}, "--engine: does not apply"),
        (FULL, {"model": "m"}, "--model: the file has several models"),
    ],
)
def test_a_bad_flag_is_named(load, content, flags, message):
    with pytest.raises(UserError, match=f"^{message}"):
        load(content, **flags)


@pytest.mark.parametrize(
    ("installed", "count", "expected"),
    [
        (True, 0, ("torch", 2, 0)),
        (False, 4, ("torch", 2, 0)),
        (True, 1, ("vllm", 1, 1)),
        (True, 4, ("vllm", 4, 1)),
    ],
)
def test_the_default_engine_suits_the_machine(monkeypatch, gpus, installed, count, expected):
    gpus(count)
    monkeypatch.setattr(machine, "is_installed", lambda _: installed)
    (entry,) = load_config(None, {}).models
    assert (entry.engine, entry.workers, entry.gpus) == expected


def test_a_key_of_another_engine_names_the_default_as_the_cause(load, gpus):
    gpus(0)
    with pytest.raises(UserError, match="not to torch, which is this machine's default `engine`"):
        load("models:\n- gpus: 1")


def test_models_share_the_spare_gpus(load, gpus):
    gpus(8)
    entries = ["name: a, workers: 2", "name: b, tensor_parallel: 2", "name: c"]
    config = load("models:\n" + "".join(f"- {{engine: vllm, {entry}}}\n" for entry in entries))
    assert [(entry.workers, entry.gpus) for entry in config.models] == [(2, 1), (2, 2), (2, 1)]


KEYS = st.sampled_from([*Config.model_fields, *ModelConfig.model_fields, "<<", "step_s", "x"])
SCALARS = st.sampled_from(["", "~", "0", "2", "-1", "1e999", "sim", "vllm", "~x/", '"\\0"', '"\'"'])


def mappings(values):
    pairs = st.lists(st.tuples(KEYS, values), max_size=3)
    return pairs.map(lambda pairs: "{" + ", ".join(f"{k}: {v}" for k, v in pairs) + "}")


VALUES = st.recursive(
    SCALARS, lambda inner: mappings(inner) | inner.map("[{}]".format), max_leaves=4
)


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(content=mappings(VALUES) | mappings(VALUES).map("models: [{}]".format))
def test_any_file_gives_a_fleet_or_a_clear_error(load, content):
    with suppress(UserError):
        assert all(entry.workers or entry.attach for entry in load(content).models)
