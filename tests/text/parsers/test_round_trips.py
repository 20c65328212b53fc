"""Whatever is valid passes the grammar and is read back as it was meant, in every syntax."""

import json
import re
from itertools import pairwise
from random import Random

import jsonschema
import pytest

from kt_service.common.records import SamplingParams
from kt_service.text.grammar.constraints import lark_rule
from tests.text.families import tool
from tests.text.grammar.random_schemas import KEYS, Drawer
from tests.text.replies import check, loaded

# What the manual says that a string cannot hold, in each syntax that writes strings without quotes.
UNWRITABLE = {
    "qwen3_coder": r"</parameter>\s*(<parameter=|</function>\s*</tool_call>)|\n</parameter>\s*</function>",
    "glm": r"</arg_value>\s*(<arg_key>|</tool_call>)",
    "minimax-m2": r'</parameter>\n*(<parameter name="|</invoke>)',
    "deepseekv4": r"</｜DSML｜parameter>\s*</?｜DSML｜",
}
SEEDS = [range(2), pytest.param(range(2, 30), marks=pytest.mark.long)]


def drawer_for(model, seed):
    """A special token is not text, so no string holds one."""
    special = [re.escape(model.tokenizer.added[token_id]) for token_id in model.tokenizer.special_ids]
    unwritable = re.compile("|".join([*special, UNWRITABLE.get(model.family.parser, "(?!)")]))
    return Drawer(Random(seed), lambda text: not unwritable.search(text))


def split(text, random):
    cuts = sorted(random.choices(range(len(text) + 1), k=random.choice([3, len(text) // 4])))
    return [text[start:end] for start, end in pairwise([0, *cuts, None])]


def exactly(value):
    """Unlike `==`, it tells `true` from 1."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_random_arguments_pass_the_grammar_and_parse_back(model, seeds):
    for seed in seeds:
        seed = f"{model.family.template} {seed}"  # so that each syntax meets other schemas
        (schema, draw), random = drawer_for(model, seed).parameters(), Random(seed)
        turn = model.turn([tool("f", strict=random.random() < 0.5, **schema)], call_required=random.random() < 0.3)
        for _ in range(2):
            calls = [("f", draw()) for _ in range(1 + model.family.parallel)]
            for _, arguments in calls:
                jsonschema.validate(arguments, schema)
            text = model.written("", calls)
            assert model.allows(text, turn), (schema, text)
            for pieces in ([text], [*text], split(text, random)):
                _, content, made, is_whole = model.parse(pieces, turn)
                assert (content, exactly(loaded(made)), is_whole) == ("", exactly(calls), True), (schema, text)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}], ids=str)
def test_a_random_answer_passes_its_response_format(models, seeds, layout):
    model = models["qwen3"]
    for seed in seeds:
        schema, draw = drawer_for(model, f"{layout} {seed}").parameters()
        turn = model.turn([], answer_rule=lark_rule(SamplingParams(json_schema=schema), check))
        for _ in range(3):
            answer = json.dumps(draw(), ensure_ascii=False, **layout)
            assert model.allows(model.written(answer), turn), (schema, answer)
            assert model.parse([*model.written(answer)], turn)[1] == answer


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v4", "gemma-4"])
def test_whatever_a_random_schemas_grammar_allows_is_valid(models, name, seeds):
    form = "{}:" if name == "gemma-4" else '"{}"'
    model, words = models[name], ["é", *map(form.format, (*KEYS, "action") * 4)]
    for seed in seeds:
        schema, _ = drawer_for(model, seed).parameters()
        turn = model.turn([tool("f", strict=True, **schema)], call_required=True, parallel=False)
        [(_, arguments)] = loaded(model.parse([text := model.wander(turn, seed, words)], turn)[2])
        assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (schema, text)
