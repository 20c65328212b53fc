"""An update must mean by each token what the served tokenizer does."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.kept_model import keep_model
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings
from kt_service.text.tokenizer import token_check
from tests.runner.weight_updates.training import from_disk, trained
from tests.support.checkpoints import EOS, change_config, write_random_checkpoint
from tests.support.loops import running_loop


def end_with(folder, *ids):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder


def remove(folder, *patterns):
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()


def save_again(folder, added=(), **options):
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)


def swap_two(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))


@pytest.fixture
def old(tmp_path):
    return end_with(write_random_checkpoint(tmp_path / "old", "qwen3_moe", vocab_size=288), EOS, EOS + 1)


@pytest.fixture
def children(monkeypatch):
    """The comparisons that were made, in this process."""

    def child(name, main, arguments):
        main(answers.append, **arguments)
        return nullcontext(SimpleNamespace(wait_ready=lambda: answers[-1]))

    answers = []
    monkeypatch.setattr(token_check, "Child", child)
    return answers


def check(old, change, **options):
    change(new := shutil.copytree(old, old.with_name("new")))
    with keep_model(Settings(model=str(old), **options), old) as kept:
        tokens = token_check.TokenCheck(kept)
        for _ in range(2):
            tokens.check(new, read_config(new).eos_token_ids)


@pytest.mark.parametrize(
    ("change", "comparisons"),
    [
        (lambda new: None, 0),
        (lambda new: remove(new, "tokenizer*", "generation_config.json"), 0),
        (lambda new: remove(new, "tokenizer.json"), 1),
        (lambda new: save_again(new, pad_token="<|end|>", padding_side="left"), 1),
        (lambda new: save_again(new, eos_token="<|system|>"), 1),
        (lambda new: end_with(change_config(new, eos_token_id=EOS + 1), EOS + 1), 1),  # the tokenizer has the other
    ],
)
def test_the_same_tokens_pass_and_are_compared_once_at_most(old, children, change, comparisons):
    check(old, change)
    assert len(children) == comparisons


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (swap_two, "its token 97 is 'b', not 'a'"),
        (lambda new: save_again(new, added=["<tool>"]), "its token 260 is '<tool>', not unused"),
        (lambda new: save_again(new, eos_token="<|user|>"), r"end tokens are \[256, 257, 258\], not \[256, 257\]"),
        (lambda new: (save_again(new, eos_token="<|user|>"), remove(new, "tokenizer.json")), r"257, 258\], not"),
        (lambda new: end_with(new, EOS), r"end tokens are \[256\], not"),
        (lambda new: remove(change_config(new, eos_token_id=5), "tokenizer*", "generation*"), r"are \[5, 256\]"),
    ],
)
def test_other_tokens_are_refused(old, children, change, words):
    with pytest.raises(StartError, match=words):
        check(old, change)


def test_the_tokenizer_that_a_flag_has_replaced_does_not_bar_the_models_own_folder(old, children, tmp_path):
    swap_two(other := shutil.copytree(old, tmp_path / "other"))
    check(old, lambda new: None, tokenizer_path=str(other))
    assert not children


def test_a_refused_update_leaves_the_old_model_serving(old, tmp_path):
    swap_two(new := trained(old, tmp_path / "new"))
    with running_loop(old) as loop:
        version = loop.stats().weight_version
        with pytest.raises(RequestError, match="has other tokens than the served model"):
            from_disk(loop, new)
        assert (loop.stats().weight_version, loop.stats().weights_fault) == (version, "")
        remove(new, "tokenizer*")
        from_disk(loop, new)
        assert loop.stats().weight_version != version
