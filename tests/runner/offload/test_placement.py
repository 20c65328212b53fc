from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kt_service import _engine
from kt_service.bench.hooks import reroute
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner.kernels.expert_cache import CacheTables
from kt_service.runner.offload.placement import Profile, first_rates
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.runner.offload.size_classes import SizeClasses
from tests.engine.harness import empty_arena
from tests.support.checkpoints import write_random_checkpoint
from tests.support.loops import complete, running_loop
from tests.support.simulated_gpu import LateCopier, LateStream, every_gpu, gpu_loop

CONFIG = SimpleNamespace(num_layers=3, moe_layers=(1, 2), num_experts=4, top_k=2)
COUNTS = torch.tensor([[[9, 9, 9, 9], [0, 5, 0, 1], [2, 0, 0, 3]], [[9, 9, 9, 9], [0, 2, 0, 2], [3, 0, 1, 1]]])


def rates_for(strategy=None, path=None):
    options = {"kt_expert_placement_strategy": strategy, "init_expert_location": path and str(path)}
    return first_rates(Settings(model="any", **options), CONFIG)


def first_set(tmp_path, rates):
    """Of four slots. The saved profile favours the second layer, and must outlast a start that learns nothing."""
    profile, stream = Profile(tmp_path / "profile.json"), LateStream(torch.device("cpu"))
    profile.save(saved := np.array([[0.0] * 4, [0.5] * 4]))
    arena = empty_arena(_engine.Layout(layers=2, experts=4, hidden=32, width=32, format="bf16"))
    with closing(LateCopier(arena, stream)) as copier:
        classes, tables = SizeClasses(copier.expert_bytes, 4), CacheTables([0, 0], 4, CONFIG.top_k, 4, stream.device)
        bank = torch.empty(classes.bank_bytes(4), dtype=torch.uint8)
        resident = ResidentExperts(stream, copier, classes, tables, bank, len(bank), profile, rates)
        resident.close()
    assert (profile.load((2, 4)) == saved).all()
    return np.flatnonzero(resident.slot_of >= 0).tolist()


@pytest.mark.parametrize(
    ("strategy", "path", "expected"),
    [
        (None, None, [4, 5, 6, 7]),
        ("frequency", "trivial", [4, 5, 6, 7]),
        ("uniform", None, [0, 1, 4, 5]),
        ("front-loading", None, [0, 1, 2, 3]),
    ],
)
def test_a_strategy_chooses_the_first_set(tmp_path, strategy, path, expected):
    assert first_set(tmp_path, rates_for(strategy, path)) == expected


def test_random_is_the_same_at_every_start(tmp_path):
    chosen = first_set(tmp_path, rates_for("random"))
    assert chosen == first_set(tmp_path, rates_for("random"))
    assert chosen not in ([0, 1, 4, 5], [0, 1, 2, 3], [4, 5, 6, 7])


@pytest.mark.parametrize("stored", [{"logical_count": COUNTS.int(), "rank": 0}, COUNTS[:, 1:].float()])
def test_counts_become_rates_with_or_without_dense_layers(tmp_path, stored):
    torch.save(stored, path := tmp_path / "counts.pt")
    np.testing.assert_allclose(rates_for(path=path), [[0, 1.4, 0, 0.6], [1, 0, 0.2, 0.8]])
    assert first_set(tmp_path, rates_for("frequency", path)) == [1, 3, 4, 7]


def test_counts_that_another_strategy_leaves_unread_are_named(tmp_path, capsys):
    assert not rates_for("uniform", tmp_path / "counts.pt").any()
    assert "--init-expert-location has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored", "problem"),
    [
        (None, "No such file"),
        (b"{}", "not a .pt file"),
        (CONFIG, "not a .pt file of tensors"),
        ({"counts": COUNTS}, "no tensor logical_count"),
        (COUNTS[0], r"\[3, 4\], not \[steps, 3, 4\]"),
        (COUNTS[..., :3], r"\[2, 3, 3\], not \[steps, 3, 4\]"),
        (COUNTS / 0, "non-finite"),
        (-COUNTS, "negative"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, stored, problem):
    path = tmp_path / "counts.pt"
    if isinstance(stored, bytes):
        path.write_bytes(stored)
    elif stored is not None:
        torch.save(stored, path)
    with pytest.raises(StartError, match=f"--init-expert-location .*{problem}"):
        rates_for(path=path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@every_gpu
def test_a_start_takes_the_counts_and_reports_the_hits_of_its_set(gpu, folder, tmp_path, monkeypatch):
    """Every token is sent to experts 2 to 6, of which the file favours two in one layer of the three."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    counts = torch.zeros(1, 3, 7)
    counts[0, 1, [0, 4, 6]] = 1
    torch.save({"logical_count": counts}, path := tmp_path / "counts.pt")
    monkeypatch.setattr("kt_service.runner.offload.popularity.MIN_GAIN", np.inf)
    options = {"kt_num_gpu_experts": 1, "init_expert_location": path, "disable_cuda_graph": True}
    with gpu_loop(gpu, folder, **options) as core:
        executors = core.runner.executors
        assert (executors.resident.slot_of >= 0).nonzero().tolist() == [[1, 0], [1, 4], [1, 6]]
        assert core.stats().expert_choices == 0
        reroute(core.runner, lambda layer, ids: torch.arange(2, 7).to(ids).repeat(len(ids), 1))
        complete(core, Request("a", [1, 2, 3], SamplingParams(max_tokens=24, ignore_eos=True)))
        stats, expert_bytes = core.stats(), core.experts.layout.layer(0).expert_bytes
    assert 15 * stats.resident_hits == 2 * stats.expert_choices > 0
    assert (stats.resident_slots, stats.resident_bytes) == (3, 3 * expert_bytes)


def test_a_strategy_without_resident_experts_is_named(folder, capsys):
    with running_loop(folder, kt_expert_placement_strategy="uniform"):
        assert "no experts are resident, so --kt-expert-placement-strategy" in capsys.readouterr().err
