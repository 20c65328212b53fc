"""What drafts gain on real text: a source file with one name changed, and free prose. The best round counts."""

import inspect
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from kt_service.bench.report import positive, positives, report
from kt_service.common.errors import StartError
from kt_service.common.records import SamplingParams

if TYPE_CHECKING:
    from kt_service import LLM

FILE_CHARACTERS = 1500
TOPICS = ("tides", "bread", "glaciers", "chess", "bees", "Venice", "clocks", "volcanoes")
FORMS = ("an essay", "a story")


class Run(NamedTuple):
    tokens_per_second: float
    texts: list[str]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--batch", type=positives, default=[1], metavar="B[,B]", help="requests at once")
    parser.add_argument("--output-tokens", type=positive, default=400, metavar="M", help="at most")
    parser.add_argument("--rounds", type=positive, default=3)


def run(args: Namespace) -> None:
    if args.settings.speculative_algorithm == "none":
        raise StartError("this compares a drafter with none; drop --speculative-algorithm none")
    report(_measure(args), args.json)


def _measure(args: Namespace) -> Iterator[dict[str, Any]]:
    """Each round starts anew, so the drafter and its tuner have learnt nothing from the one before."""
    from kt_service import LLM

    cases = list(product((_rewrite, _prose), args.batch))
    runs: defaultdict[Any, list[Run]] = defaultdict(list)
    for _, algorithm in product(range(args.rounds), ("none", args.settings.speculative_algorithm)):
        with LLM(**asdict(args.settings) | {"speculative_algorithm": algorithm}) as llm:
            for task, batch in cases:
                prompts = [task(number) for number in range(batch)]
                _answer(llm, prompts, 1)  # which leaves the prompts in the prefix cache
                runs[task, batch, algorithm == "none"].append(_answer(llm, prompts, args.output_tokens))
    for task, batch in cases:
        plain, drafted = (max(runs[task, batch, is_plain]) for is_plain in (True, False))
        yield {
            "task": task.__name__.strip("_"),
            "batch": batch,
            "decode_tok_s": round(plain.tokens_per_second, 1),
            "drafted_decode_tok_s": round(drafted.tokens_per_second, 1),
            "gain": round(drafted.tokens_per_second / plain.tokens_per_second, 3),
            "same_texts": sum(map(str.__eq__, plain.texts, drafted.texts)),
        }


def _answer(llm: "LLM", prompts: list[str], max_tokens: int) -> Run:
    params, start = SamplingParams(max_tokens=max_tokens, temperature=0), time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(lambda text: llm.chat([{"role": "user", "content": text}], params), prompts))
    tokens = sum(len(answer.token_ids) for answer in answers)
    return Run(tokens / (time.perf_counter() - start), [answer.text for answer in answers])


def _rewrite(number: int) -> str:
    """The files are pieces of Python's own argparse.py, each from the start of a method."""
    source = inspect.getsource(inspect.getmodule(ArgumentParser))  # type: ignore[arg-type]
    methods = source[source.index("class _ActionsContainer") :].split("\n    def ")[1:]
    text = "".join(f"\n    def {method}" for method in methods[number % len(methods) :] + methods)[:FILE_CHARACTERS]
    file = text.rpartition("\n")[0]
    return f"```python{file}\n```\n\nRewrite this code with `self` renamed to `this`. Change nothing else."


def _prose(number: int) -> str:
    return f"Write {FORMS[number // len(TOPICS) % len(FORMS)]} of 500 words about {TOPICS[number % len(TOPICS)]}."
