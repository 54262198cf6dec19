"""The sample files, and how a cluster's configuration differs from one machine's."""

from pathlib import Path

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from warmroute.cluster.blueprint import Blueprint
from warmroute.cluster.config_loader import load_cluster_config
from warmroute.cluster.crew import Crew
from warmroute.cluster.errors import UserError
from warmroute.cluster.roster import Roster
from warmroute.cluster.serve_app import build

SAMPLES = Path(__file__).parents[2] / "cluster/deploy"
RAY_SERVICE, SERVICE = yaml.safe_load_all((SAMPLES / "kuberay.yaml").read_text())
SERVE_FILE = yaml.safe_load((SAMPLES / "serve.yaml").read_text())
KUBERAY_SERVE = yaml.safe_load(RAY_SERVICE["spec"]["serveConfigV2"])
ARGS = SERVE_FILE["applications"][0]["args"]


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    for name in ("SECRET", "ADMIN_KEY", "API_KEY"):
        monkeypatch.setenv(f"WARMROUTE_{name}", f"{name}-0123456789abcdef")
    monkeypatch.setenv("WARMROUTE_STORE", "postgresql://user@database/warmroute")


@pytest.mark.parametrize("sample", [SERVE_FILE, KUBERAY_SERVE])
def test_serve_accepts_the_sample_and_it_builds(sample):
    (application,) = ServeDeploySchema.model_validate(sample).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    deployment = build(application.args)._bound_deployment
    assert (deployment.name, deployment.num_replicas) == ("router", 2)


def test_the_kubernetes_objects_agree_with_each_other():
    cluster = RAY_SERVICE["spec"]["rayClusterConfig"]
    routers, gpus = cluster["workerGroupSpecs"]
    config = load_cluster_config(KUBERAY_SERVE["applications"][0]["args"])
    assert ray.__version__.startswith(cluster["rayVersion"].rpartition(".")[0])
    assert SERVICE["spec"]["selector"] == routers["template"]["metadata"]["labels"]
    assert routers["template"]["spec"]["containers"][0]["ports"][0]["containerPort"] == config.port
    assert (routers["replicas"], gpus["maxReplicas"]) == (
        config.routers,
        config.models[0].max_workers,
    )


def test_defaults_do_not_come_from_the_machine_that_reads_the_file(tmp_path):
    path = tmp_path / "fleet.yaml"
    path.write_text(yaml.safe_dump(ARGS | {"port": None, "models": [{"tensor_parallel": 4}]}))
    config = load_cluster_config(path)
    (entry,) = config.models
    assert (config.host, config.port) == ("0.0.0.0", 8080)
    assert (entry.engine, entry.workers, entry.gpus) == ("vllm", 1, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secret": None, "tenants": None}, "needs `secret`, `tenants` in"),
        ({"store": "store.db"}, "several machines need PostgreSQL"),
        ({"models": [{"wokers": 2}]}, r"^models\[0\].wokers: unknown key; did you mean `workers`"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(UserError, match=message):
        load_cluster_config(ARGS | change)


def test_groups_name_their_workers_and_a_new_count_overrides_scaling():
    config = load_cluster_config(ARGS)
    assert list(Roster().workers(config)) == ["h100-0", "h100-1", "l40s-0"]
    assert Roster(scaled={"l40s": (1, 9), "h100": (5, 7)}).counts(config) == {"h100": 2, "l40s": 6}


@pytest.mark.parametrize(
    ("top", "entry", "restarts"),
    [
        ({"routers": 5, "region": "new"}, {"workers": 3, "max_workers": 9}, False),
        ({}, {"vllm_args": "--enforce-eager"}, True),
        ({}, {"accelerator": "H200"}, True),
        ({"secret": "another-0123456789abcdef"}, {}, True),
    ],
)
def test_a_worker_is_outdated_only_by_what_it_was_started_with(top, entry, restarts):
    old, new = (
        Crew("warmroute", Blueprint(load_cluster_config(args), {}))
        for args in (ARGS, ARGS | top | {"models": [ARGS["models"][0] | entry]})
    )
    version = old._fingerprint(old.config.models[0])
    assert new.is_outdated(version, new.config.models[0]) == restarts
