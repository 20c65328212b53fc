from argparse import ArgumentParser

import pytest

from kt_service import StartError
from kt_service.cli.options import add_settings, read_flags
from kt_service.cli.serve import read_command_line
from kt_service.cli.speculative_flags import SWITCHES, WITHOUT_EFFECT
from kt_service.common.settings import Settings


def drafting_of(flags):
    """`flags` are written without their prefix."""
    settings, _ = read_command_line([*flags.replace("--", "--speculative-").split(), "m"])
    return settings.speculative_algorithm, settings.speculative_num_draft_tokens, settings.speculative_draft_model_path


@pytest.mark.parametrize(
    "flags, drafting",
    [
        ("", ("auto", None, None)),
        ("--algorithm=", ("auto", None, None)),
        ("--algorithm None", ("none", None, None)),
        ("--algorithm ngram --num-draft-tokens 16", ("NGRAM", 16, None)),
        ("--algorithm EAGLE --num-steps 3 --eagle-topk 1 --num-draft-tokens 4", ("EAGLE", 3, None)),
        ("--algorithm NextN --num-steps 5 --num-draft-tokens 2 --accept-threshold-acc 1.0", ("NEXTN", 2, None)),
        ("--num-steps 5 --num-draft-tokens 64", ("auto", 5, None)),
        ("--num-steps 2", ("auto", 2, None)),
        ("--num-steps 0", ("none", None, None)),
        ("--num-steps 3 --adaptive", ("auto", None, None)),
        ("--algorithm mtp --draft-model-path head", ("MTP", None, "head")),
        ("--draft-model head", ("auto", None, "head")),
    ],
)
def test_what_can_be_done_is_done_without_a_word(flags, drafting, caplog):
    assert (drafting_of(flags), caplog.text) == (drafting, "")


@pytest.mark.parametrize(
    "flags, drafting, words",
    [
        ("--algorithm EAGLE3 --draft-model-path a/b --num-steps 5", ("auto", None, None), "EAGLE3 is not supported"),
        ("--algorithm standalone --num-draft-tokens 64", ("auto", None, None), "standalone is not supported"),
        ("--num-draft-tokens 64", ("auto", 16, None), "at most 16 drafts"),
        ("--num-draft-tokens many --num-steps 2", ("auto", 2, None), "'many' is no count"),
        ("--num-steps -1", ("auto", None, None), "'-1' is no count"),
        ("--algorithm NGRAM --draft-model-path a/b", ("NGRAM", None, None), "loads no head"),
        ("--eagle-topk 8 --num-steps 5", ("auto", 5, None), "form a chain"),
        ("--eagle-topk all", ("auto", None, None), "form a chain"),
        ("--accept-threshold-single 0.5", ("auto", None, None), "keeps the output exact"),
    ],
)
def test_anything_else_starts_with_the_nearest_thing_and_one_warning(flags, drafting, words, caplog):
    assert drafting_of(flags) == drafting
    [warning] = caplog.messages
    assert words in warning


def test_a_flag_without_effect_is_named_with_its_reason(caplog):
    for reason, names in WITHOUT_EFFECT.items():
        for name in names:
            flag = name.replace("_", "-")
            assert drafting_of(f"--{flag}" if name in SWITCHES else f"--{flag} 2") == ("auto", None, None)
            assert caplog.messages[-1] == f"{reason}; drop --speculative-{flag}"


def test_the_client_and_the_benchmarks_take_any_case_and_no_other_drafter():
    add_settings(parser := ArgumentParser())
    parsed = read_flags(Settings, parser.parse_args(["m", "--speculative-algorithm", "Ngram"]))
    assert parsed == Settings(model="m", speculative_algorithm="ngram")
    assert parsed.speculative_algorithm == "NGRAM"
    with pytest.raises(StartError, match="--speculative-algorithm must be one of auto, none, NGRAM"):
        Settings(model="m", speculative_algorithm="EAGLE3")
