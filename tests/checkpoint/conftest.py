import pytest

from tests.support.checkpoints import write_random_checkpoint
from tests.support.releases import QWEN_SIZES


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A BF16 model that no test changes."""
    return write_random_checkpoint(tmp_path_factory.mktemp("original"), "qwen3_moe", **QWEN_SIZES)
