"""The `regions` section, and the certificates that it names."""

import re

import pytest
import yaml
from click.testing import CliRunner

from warmroute.cluster.cli import main
from warmroute.cluster.config_loader import load_config
from warmroute.cluster.errors import UserError
from warmroute.cluster.region_command import write_certificates
from warmroute.cluster.region_demo import write_configurations
from warmroute.cluster.router_settings import router_settings

TENANT = {"name": "a", "keys": "k" * 20}


@pytest.fixture
def load(tmp_path):
    addresses = {"us": "127.0.0.1:9001", "eu": "[::1]:9002"}
    shared = {"tenants": [TENANT | {"regions": "us"}], "models": [{"engine": "sim"}]}
    path = write_configurations(tmp_path, addresses, **shared)["us"]

    def load(section=(), **keys):
        written = yaml.safe_load(path.read_text())
        written["regions"].update(section)
        path.write_text(yaml.safe_dump(written | keys))
        return load_config(path, {})

    return load


def test_it_reaches_the_router_however_the_files_were_saved(load, tmp_path):
    clean = router_settings(load(), {})
    assert clean.regions.addresses == {"eu": ["[::1]:9002"]}
    assert clean.tenants.tenants[0].regions == {"us"}
    for name in ("authority.pem", "us.pem", "us.key"):
        file = tmp_path / name
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    config = load()
    assert router_settings(config, {}).regions == clean.regions
    assert "PRIVATE KEY" not in repr(config) + repr(clean)


@pytest.mark.parametrize(
    ("section", "keys", "message"),
    [
        ({}, {"tenants": [TENANT | {"regions": ["EU"]}]}, "no region EU; choose from eu, us"),
        ({}, {"regions": None, "region": "eu"}, "tenants[0].regions: there is no region us"),
        ({}, {"secret": None}, "needs a `secret` beside it"),
        ({}, {"region": None}, "needs `region` beside it"),
        ({}, {"port": 9001}, "the port 9001 is the clients'"),
        ({"listen": 9001}, {}, "regions.listen: 9001 is not a host and a port"),
        ({"addresses": {"eu": "https://eu:1"}}, {}, "is not a host and a port"),
        ({"addresses": {"us": "a:1"}}, {}, "names no other region"),
        ({"addresses": {"US": "a:1"}}, {}, "differs from us only in case"),
        ({"certificate": "eu.pem"}, {}, "is for eu.region.warmroute.internal, but the region us"),
        ({"certificate": "us.key"}, {}, "regions.certificate: holds no PEM certificate"),
        ({"certificate": "nowhere"}, {}, "No such file"),
        ({"authority": "other/authority.pem"}, {}, "was not signed by the `authority`"),
        ({"key": "eu.key"}, {}, "regions.key: is not the key of that certificate"),
        ({"key": "us.pem"}, {}, "holds no PEM private key"),
    ],
)
def test_a_mistake_is_named(load, tmp_path, section, keys, message):
    write_certificates(tmp_path / "other", ("us",), 1)
    with pytest.raises(UserError, match=re.escape(message)):
        load(section, **keys)


def test_certify_renews_under_the_same_authority(load, tmp_path):
    def certify(*names):
        return CliRunner().invoke(main, ["regions", "certify", *names, "--folder", str(tmp_path)])

    before = load().regions
    assert certify("us").exit_code == 0
    after = load().regions
    assert after.authority == before.authority and after.certificate != before.certificate
    assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("*.key")} == {0}
    assert "cannot be a region's name" in certify("../us").output
    (tmp_path / "authority.key").unlink()
    assert "authority.key: No such file" in certify("us").output
    assert load().regions == after
