"""Plans of Gemma 4 and GLM-4.7-Flash from their published configs. They skip where those are missing."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.runner.plan.plans import budget, pretend_ram

PUBLISHED = Path(__file__).parents[3].parent / "shared/published"
GEMMA, GLM = "newer/Gemma-4-26B-A4B", "configs/zai-org--GLM-4.7-Flash"
GIB = 1 << 30

pytestmark = pytest.mark.skipif(not PUBLISHED.exists(), reason="the published files are not here")


@pytest.fixture
def plan(tmp_path, pretend_gpu, monkeypatch):
    pretend_ram(monkeypatch, 90 * GIB)
    pretend_gpu(15)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    def planned(config, **options):
        shutil.copyfile(PUBLISHED / config, tmp_path / "config.json")
        return budget(tmp_path, load_format="dummy", gpu_kernels="triton", **options)

    return planned


def cache_bytes(planned):
    """Of a position, by the window of the layers that keep it."""
    return {group.window: size // group.page_tokens for group, size in planned.costs.page_bytes.items()}


@pytest.mark.parametrize(("config", "bits"), [("config.json", 16), ("nvfp4.config.json", 4.5)])
def test_gemma_4s_large_windows_leave_room_for_a_context_on_16_gb(plan, config, bits):
    planned = plan(f"{GEMMA}/{config}")
    assert planned.plan.context_length > 49152 and planned.plan.cache.running >= 4 and planned.resident_experts
    assert plan(f"{GEMMA}/{config}", context_length=131072).plan.cache.running == 3
    assert planned.ram(1)["routed experts"] == pytest.approx(30 * 128 * 3 * 2816 * 704 * bits / 8, rel=0.03)
    assert planned.gpu(1)["other weights"] == pytest.approx(4.82e9, rel=0.01)
    assert cache_bytes(planned) == {0: 5 * 2 * 2 * 512 * 2, 1024: 25 * 2 * 8 * 256 * 2}


@pytest.mark.parametrize("free", [10, 11, 13])
def test_gemma_4_gives_up_snapshots_for_an_agents_context_on_12_gb(plan, pretend_gpu, free):
    pretend_gpu(free)
    planned = plan(f"{GEMMA}/nvfp4.config.json")
    assert planned.plan.context_length > 40960 and 3 <= planned.plan.cache.snapshots < 8
    assert planned.plan.pool_bytes and planned.plan.experts.staging_slots >= 8
    assert plan(f"{GEMMA}/nvfp4.config.json", context_length=65536).plan.context_length == 65536


@pytest.mark.parametrize(("free", "options"), [(8, {}), (9, {}), (7.3, {"dense_format": "int8"})])
def test_gemma_4_takes_smaller_steps_for_an_agents_context_on_less(plan, pretend_gpu, free, options):
    pretend_gpu(free)
    for more in ({}, {"context_length": 24576}):
        planned = plan(f"{GEMMA}/nvfp4.config.json", speculative_algorithm="auto", **options | more)
        assert planned.plan.context_length >= 24576 and planned.plan.cache.keeps_prefixes
        assert sum(planned.gpu(planned.plan.context_length).values()) < planned.free_gpu


@pytest.mark.parametrize("free", [7, 8, 11])
def test_a_narrow_window_keeps_its_snapshots_and_requests(plan, pretend_gpu, free):
    pretend_gpu(free)
    cache = plan("configs/openai--gpt-oss-20b/config.json").plan.cache
    assert (cache.running, cache.snapshots) == (64, 24)


def test_four_ranks_repeat_only_gemmas_two_full_kv_heads(plan):
    assert cache_bytes(plan(f"{GEMMA}/config.json", tp_size=4)) == {0: 5 * 2 * 512 * 2, 1024: 25 * 2 * 2 * 256 * 2}


@pytest.mark.parametrize("ranks", [1, 4])
def test_glm_4_7_flash_has_a_long_context_on_16_gb(plan, ranks):
    planned = plan(f"{GLM}/config.json", tp_size=ranks)
    assert planned.plan.context_length > 65536 and planned.resident_experts
    assert planned.ram(1)["routed experts"] == pytest.approx(46 * 64 * 3 * 2048 * 1536 * 2, rel=0.01)
    assert cache_bytes(planned) == {0: 47 * (512 + 64) * 2}
