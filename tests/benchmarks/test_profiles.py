from dataclasses import asdict, replace

import pytest

from warmroute.benchmarks.endpoint import open_endpoint
from warmroute.benchmarks.profiles import (
    Sample,
    fit,
    fit_profile,
    load_profile,
    probe,
    save_profile,
)
from warmroute.benchmarks.workload import BenchError
from warmroute.workers.engine.profile import Profile


def samples(profile):
    """With a 20 ms trip that is no part of the engine's time."""
    return [
        Sample(
            n, 0.02 + profile.prefill_s(0, n), profile.step_s + profile.decode_context_s * (n + 8)
        )
        for n in (64, 512, 4096, 16_384, 65_536)
    ]


def test_a_fit_recovers_the_rates():
    true = Profile(step_s=0.011, decode_context_s=2e-7, prefill_token_s=9e-5, attention_s=3e-9)
    assert asdict(fit(samples(true), Profile())) == pytest.approx(asdict(true), rel=0.01)


def test_noise_never_gives_a_negative_rate():
    fitted = fit(samples(Profile(decode_context_s=-1e-9, attention_s=-1e-11)), Profile())
    assert (fitted.decode_context_s, fitted.attention_s) == (0, 0)
    assert fitted.prefill_token_s == pytest.approx(32e-6, rel=0.05)


async def test_a_live_fit_finds_the_engines_sizes_and_can_be_saved(vllm_engines, tmp_path):
    engine = vllm_engines[0]
    async with open_endpoint(engine.url) as endpoint:
        profile = await fit_profile(endpoint, Profile())
    assert profile.cache_tokens == engine.capacity_blocks * engine.block_size
    assert profile.context_tokens == engine.context_tokens
    save_profile(profile, tmp_path / "fitted.json")
    assert load_profile(str(tmp_path / "fitted.json")) == profile


async def test_a_trip_is_what_the_profile_does_not_explain(vllm_engines):
    instant = Profile(step_s=0, prefill_token_s=0, attention_s=0)
    async with open_endpoint(vllm_engines[0].url) as endpoint:
        trip_s, template_tokens = await probe(endpoint, instant, 200)
        assert trip_s > 0
        assert 0 < template_tokens < 64
        assert (await probe(endpoint, Profile(step_s=1000), 200))[0] == 0


def test_a_file_overrides_the_default(tmp_path):
    (tmp_path / "p.json").write_bytes(b'\xef\xbb\xbf{\r\n"cache_tokens": 1e5, "step_s": 0.01}\r\n')
    expected = replace(Profile(), cache_tokens=100_000, step_s=0.01)
    assert load_profile(str(tmp_path / "p.json")) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"Step_s": 1}', "unknown field `Step_s`"),
        ('{"batch_tokens": 0}', "`batch_tokens` cannot be 0"),
        ('{"step_s": "nan"}', "`step_s` cannot be nan"),
        ('{"cache_tokens": "big"}', "cache_tokens"),
        ("step_s: 1", "malformed"),
    ],
)
def test_a_bad_file_says_why(tmp_path, text, cause):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(BenchError, match=cause):
        load_profile(str(tmp_path / "p.json"))
