import json
from argparse import ArgumentParser

import pytest

from kt_service import ServiceError
from kt_service.bench import serve
from tests.server.serving import Server, free_port
from tests.support.checkpoints import write_random_checkpoint


def run(*words):
    parser = ArgumentParser()
    serve.add_arguments(parser)
    parser.set_defaults(json=True)
    serve.run(parser.parse_args(map(str, words)))


def test_percentiles_and_throughput():
    streams = [serve.TimedStream(0, [1, 1.5, 2], cached_tokens=16), serve.TimedStream(1, [4, 4.5, 5], cached_tokens=48)]
    line = serve.summarize(streams)
    assert (line["first_token_p50_ms"], line["first_token_p90_ms"], line["per_token_p99_ms"]) == (2000, 2800, 500)
    assert (line["output_tok_s"], line["cached_tokens"]) == (1.2, 32)
    assert serve.summarize([serve.TimedStream(0, [1])])["per_token_p50_ms"] is None


def test_no_server_is_a_clear_error():
    with pytest.raises(ServiceError, match="give a running server's URL"):
        run(f"http://127.0.0.1:{free_port()}")


@pytest.mark.long
def test_it_loads_a_server_that_has_no_tokenizer(tmp_path, capsys):
    model = write_random_checkpoint(tmp_path, "qwen3_moe")
    for file in model.glob("tokenizer*"):
        file.unlink()
    with Server(model, "--api-key", "secret") as server:
        url = f"http://127.0.0.1:{server.ready().port}"
        sizes = "--prefix-tokens", 64, "--prompt-tokens", 8, "--output-tokens", 5, "--concurrency", "1,3"
        run(url, "--api-key", "secret", *sizes)
        lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [(line["requests"], line["cached_tokens"]) for line in lines] == [(4, 64), (12, 64)]
        with pytest.raises(ServiceError, match="answered 401"):
            run(url)
