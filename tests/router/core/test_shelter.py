import pytest

from tests.router.core.upkeep_rig import Engine, Rig
from warmroute.router.core.job import Share


def flood(light_s, light_weight=1.0):
    """The workers that a flood is given in its fourth second, and after 40 s."""
    rig = Rig(*(Engine(name, 256) for name in "abcd"))
    jobs = [rig.send((number, 16_384), share=Share("flood")) for number in range(400)]
    for number in range(100):
        if rig.now_s < light_s:
            rig.send(("light", 256), (number, 256), share=Share("light", light_weight))
        rig.wait(0.5)
    placed = [rig.placements[job] for job in jobs if job in rig.placements]
    return [
        {placement.worker for at_s, placement in placed if start_s < at_s < start_s + 2}
        for start_s in (3, 40)
    ]


@pytest.mark.parametrize(
    ("light_s", "light_weight", "workers"),
    [
        (100, 1, ["bcd", "bcd"]),
        (5, 1, ["bcd", "abcd"]),
        (0, 1, ["abcd"] * 2),
        (100, 0.1, ["abcd"] * 2),
    ],
)
def test_a_flood_leaves_a_worker_to_a_tenant_that_is_there_and_has_that_share(
    light_s, light_weight, workers
):
    assert flood(light_s, light_weight) == [set(names) for names in workers]
