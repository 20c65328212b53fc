import pytest

from kt_service.bench.growth import Workload
from tests.bench.test_commands import lines


def test_a_longer_prompt_is_more_than_proportionally_more_work():
    assert Workload(streams=10).products == 10 * Workload().products
    assert 10 < Workload(20_000, 0).products / Workload(2_000, 0).products < 100


@pytest.mark.long
def test_it_measures_the_memory_that_adapters_take():
    [line] = lines("growth", "--only", "adapters", "--factor", 3, "--rounds", 1)
    assert (line["grows"], line["sizes"], line["arithmetic_ratio"]) == ("adapters", [8, 24], 3)
    assert min(line["cpu_seconds"]) > 0
    assert line["added_mib"][1] > line["added_mib"][0] > 8 * 3  # one adapter's factors are 3 MiB in BF16
