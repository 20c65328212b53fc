import json
import math

import pytest

from kt_service.text.params import sampling_defaults

RECOMMENDED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}


def defaults_of(folder, values):
    (folder / "generation_config.json").write_text(json.dumps(values), encoding="utf-8-sig")
    return sampling_defaults(folder)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (RECOMMENDED | {"do_sample": True, "max_new_tokens": 9, "eos_token_id": [1]}, RECOMMENDED),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"top_k": 0, "top_p": None}, {"top_k": -1}),
        ({"top_k": 50.0}, {"top_k": 50}),
    ],
)
def test_the_makers_settings_become_defaults(tmp_path, capsys, values, expected):
    assert defaults_of(tmp_path, values) == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("name", "value"), [("top_p", 7), ("top_k", math.inf), ("top_k", True), ("temperature", "1")])
def test_a_bad_value_is_left_out_with_a_warning(tmp_path, capsys, name, value):
    assert defaults_of(tmp_path, {name: value, "min_p": 0.1}) == {"min_p": 0.1}
    assert f"generation_config.json: {name} must be" in capsys.readouterr().err


def test_a_folder_without_the_file_has_none(tmp_path):
    assert sampling_defaults(tmp_path) == {}
