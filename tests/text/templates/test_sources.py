import json
import os

import pytest
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from kt_service.common.errors import StartError
from kt_service.text.templates.sources import adapter_template

PLAIN, WITH_TOOLS = "\n<{{ messages[0].content }}>\n  ", "{% macro f() %}é{% endmacro %}{{ f() }}{{ tools | length }}\n"
MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("template", [PLAIN, {"default": PLAIN, "tool_use": WITH_TOOLS}])
def test_what_a_trainer_saved_renders_as_it_did_there(tmp_path, template, as_files):
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()), chat_template=template)
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)
    for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
        ours = tokenizer.apply_chat_template(MESSAGES, tools, chat_template=adapter_template(tmp_path), tokenize=False)
        assert ours == tokenizer.apply_chat_template(MESSAGES, tools, tokenize=False)


def test_a_file_of_its_own_wins_over_the_tokenizers_entry_and_that_over_the_processors(tmp_path):
    assert adapter_template(tmp_path) is adapter_template(tmp_path / "absent") is None
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert adapter_template(tmp_path) is None
    for name in ("chat_template.json", "tokenizer_config.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert adapter_template(tmp_path) == name
    (tmp_path / "chat_template.jinja").write_text("é", encoding="utf-8-sig")
    assert adapter_template(tmp_path) == "é"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("chat_template.jinja", lambda path: path.write_text("é", encoding="latin-1")),
        ("chat_template.jinja", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1")),
        ("chat_template.jinja", lambda path: path.symlink_to("gone")),
        ("chat_template.jinja", os.mkfifo),
        ("tokenizer_config.json", lambda path: path.write_text('{"chat_template": 3}')),
        ("tokenizer_config.json", lambda path: path.write_text('{"chat_te')),
    ],
)
def test_an_unreadable_one_is_named(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(StartError, match=name):
        adapter_template(tmp_path)
