import pytest

from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import write_random_checkpoint
from tests.text.families import FAMILIES, PUBLISHED_FAMILIES, PUBLISHED_FOLDER, write_family
from tests.text.replies import Model


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """A token's id is its byte."""
    return load_tokenizer(write_random_checkpoint(tmp_path_factory.mktemp("bytes"), "granitemoe"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    made = {name: Model(write_family(root / name, family), family) for name, family in FAMILIES.items()}
    spelled = write_family(root / "spelled", FAMILIES["qwen3.5"], with_tokens=False)
    return made | {"no tokens": Model(spelled, FAMILIES["qwen3.5"])}


@pytest.fixture(scope="session")
def published_models(tmp_path_factory):
    if not PUBLISHED_FOLDER.exists():
        pytest.skip("needs the published templates")
    root = tmp_path_factory.mktemp("published")
    return {name: Model(write_family(root / name, family), family) for name, family in PUBLISHED_FAMILIES.items()}


@pytest.fixture(
    params=[*FAMILIES, "no tokens", *(pytest.param(name, marks=pytest.mark.long) for name in PUBLISHED_FAMILIES)]
)
def model(request):
    return request.getfixturevalue("published_models" if request.param in PUBLISHED_FAMILIES else "models")[
        request.param
    ]
