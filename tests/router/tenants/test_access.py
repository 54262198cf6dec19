import pytest

from warmroute.router.core.job import Share
from warmroute.router.errors import ApiError
from warmroute.router.tenants import Tenants, TenantSettings, TenantsSettings

KEYED = [TenantSettings("a", ["key-a", "k+a/2="], 3, 0.25), TenantSettings("b", ["key-b"])]
ELSEWHERE = "192.0.2.1"


def tenants(*arguments, **settings):
    return Tenants(TenantsSettings(*arguments, **settings), count=None)


def scope(server="127.0.0.1", query="", **headers):
    """A request as it reaches the router at the address `server`."""
    headers = {"host": "localhost:8000"} | headers
    pairs = [(name.replace("_", "-").encode(), text.encode()) for name, text in headers.items()]
    return {"server": (server, 8000), "query_string": query.encode(), "headers": pairs}


def status_of(check, request):
    try:
        check(request)
    except ApiError as error:
        assert "key-a" not in error.message
        return error.status
    return 200


@pytest.mark.parametrize(
    "sent",
    [
        {"authorization": "Bearer key-a"},
        {"authorization": "bearer  key-a"},
        {"x_api_key": "key-a"},
        {"x_goog_api_key": "k+a/2="},
        {"query": "key=key-a"},
        {"query": "alt=sse&key=k%2Ba%2F2%3D&b=c"},
        {"query": "key=k+a/2="},
        {"authorization": "Bearer key-a", "x_api_key": "a provider's, from the environment"},
        {"x_api_key": "key-a", "server": ELSEWHERE, "origin": "https://app.example"},
    ],
)
def test_a_key_names_its_tenant_in_any_style(sent):
    assert tenants(KEYED).identify(scope(**sent)).share == Share("a", 3, 0.25)


@pytest.mark.parametrize(
    "sent",
    [
        {},
        {"authorization": "Bearer "},
        {"authorization": "Basic key-a"},
        {"x_api_key": "key-aa"},
        {"x_api_key": "key-"},
        {"x_api_key": "KEY-A"},
        {"x_api_key": "clé"},
        {"x_api_key": "key-admin"},
        {"query": "monkey=key-a"},
        {"query": "key=%ff%"},
        {"x_api_key": "key-a", "x_goog_api_key": "key-b"},
    ],
)
def test_anything_else_is_a_401(sent):
    assert status_of(tenants(KEYED, admin_key="key-admin").identify, scope(**sent)) == 401


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({}, 200),
        ({"x_api_key": "anything", "server": "::1"}, 200),
        ({"host": "llm.example", "x_forwarded_for": ELSEWHERE}, 200),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "vscode-webview://1234"}, 200),
        ({"server": ELSEWHERE, "x_api_key": "anything"}, 403),
        ({"origin": "https://site.example"}, 403),
        ({"origin": "http://localhost.site.example"}, 403),
        ({"origin": "http://site.example:8000", "host": "site.example:8000"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_without_keys_only_programs_on_this_machine_are_served(sent, status):
    assert status_of(tenants().identify, scope(**sent)) == status


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({}, 200),
        ({"host": "[::1]:8000", "server": "::ffff:127.0.0.1"}, 200),
        ({"sec_fetch_site": "none"}, 200),
        ({"sec_fetch_site": "same-origin", "origin": "http://localhost:8000"}, 200),
        ({"server": ELSEWHERE}, 403),
        ({"server": ELSEWHERE, "x_api_key": "key-a"}, 403),
        ({"x_forwarded_for": "127.0.0.1"}, 403),
        ({"sec_fetch_site": "cross-site"}, 403),
        ({"sec_fetch_site": "same-site"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
        # A page whose name has been pointed at this machine.
        ({"host": "site.example:8000"}, 403),
        ({"host": "127.0.0.1.site.example:8000", "sec_fetch_site": "same-origin"}, 403),
        ({"host": "[:"}, 403),
    ],
)
def test_without_an_admin_key_admin_calls_must_be_local(sent, status):
    assert status_of(tenants(KEYED).check_admin, scope(**sent)) == status


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"authorization": "Bearer key-admin", "server": ELSEWHERE, "host": "llm.example"}, 200),
        ({}, 401),
        ({"x_api_key": "key-a"}, 401),
        ({"query": "key=key-admin"}, 401),
        ({"x_api_key": "key-admin", "origin": "https://site.example"}, 403),
    ],
)
def test_an_admin_key_is_needed_everywhere_once_there_is_one(sent, status):
    assert status_of(tenants(KEYED, admin_key="key-admin").check_admin, scope(**sent)) == status


def test_a_salt_follows_the_secret_and_the_name_but_not_the_keys():
    def salt(secret, name, key):
        return tenants([TenantSettings(name, [key])], secret).named(name).salt(None)

    assert salt("s", "a", "old") == salt("s", "a", "new")
    assert len({salt("s", "a", "k"), salt("t", "a", "k"), salt("s", "b", "k"), None}) == 4


def test_settings_do_not_print_their_secrets():
    assert "key-" not in repr(TenantsSettings(KEYED, "key-secret", "key-admin"))
