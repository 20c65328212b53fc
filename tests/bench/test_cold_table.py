import pytest

from tests.bench.test_commands import bench, lines
from tests.bench.test_model_adapters import SMALL
from tests.runner.models.qwen4 import write_qwen4
from tests.support.checkpoints import write_random_checkpoint

pytestmark = pytest.mark.long


@pytest.mark.parametrize("words", [[], ["--load-format", "dummy", "--table-gib", 0.01]], ids=["stored", "random"])
def test_a_cold_table_is_timed_beside_a_warm_one(tmp_path, words):
    [line] = lines("model", write_qwen4(tmp_path), "--cold-table", *words, *SMALL)
    assert line["warm_table_misses"] <= line["cold_table_misses"] > 0
    for phase in ("prefill", "decode"):
        share = line[f"cold_{phase}_tok_s"] / line[f"{phase}_tok_s"]
        assert line[f"cold_{phase}_share"] == pytest.approx(share, rel=0.02)


def test_a_model_without_a_table_is_refused(tmp_path):
    result = bench("model", write_random_checkpoint(tmp_path, "qwen3_moe"), "--cold-table", *SMALL)
    assert result.returncode == 1 and "--cold-table needs a model with an n-gram table" in result.stderr
