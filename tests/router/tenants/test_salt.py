from itertools import product

from warmroute.router.tenants.salt import derive_salt


def test_without_any_salt_the_engine_gets_none():
    assert derive_salt(None, None) is None


def test_a_client_only_subdivides_its_tenants_cache():
    tenants = [None, "a", "ab", "b"]
    # Among these are the very salts that other tenants' requests are sent with.
    clients = [None, "a", "b", "bc", "c", derive_salt("a", None), derive_salt("b", "c")]
    pairs = list(product(tenants, clients))
    assert len({derive_salt(*pair) for pair in pairs}) == len(pairs)


def test_any_clients_salt_gives_one_that_vllm_accepts():
    salt = derive_salt(None, "a@b/c\\\0" * 100)
    assert salt.isalnum()
    assert len(salt) <= 128
