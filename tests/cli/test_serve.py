import socket
from argparse import ArgumentParser
from types import SimpleNamespace

import pytest

from kt_service.cli.options import add_settings, read_flags
from kt_service.cli.serve import _announce
from kt_service.common.records import RunnerInfo
from kt_service.common.settings import Settings
from tests.server.serving import Server
from tests.support.checkpoints import write_random_checkpoint


def parsed(*arguments):
    parser = ArgumentParser()
    add_settings(parser)
    assert "--gpu-memory" in parser.format_help()
    return read_flags(Settings, parser.parse_args(arguments))


def failure_of(model, *flags):
    with Server(model, *flags) as server:
        assert server.process.wait() == 1
        assert "Traceback" not in server.output
        return server.output


def test_flags_become_settings():
    assert parsed("m") == Settings(model="m")
    flags = ["--isa", "avx2", "--gpu-memory", "1.5", "--context-length", "64"]
    assert parsed("m", *flags) == Settings(model="m", isa="avx2", gpu_memory=1.5, context_length=64)
    assert parsed("m", "--kt-numa-nodes", "0", "1").kt_numa_nodes == [0, 1]


@pytest.mark.parametrize("flags", [("--context-length", 0), ("--port", 70000)])
def test_a_value_out_of_range_names_its_flag(tmp_path, flags):
    assert f"kt-serve: {flags[0]} must be" in failure_of(tmp_path, *flags)


def test_each_further_path_gets_a_line_at_the_start(capsys):
    info = RunnerInfo(8, 16, 32, "cuda", "triton", "bf16", paths=["one path", "another"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link, admission = SimpleNamespace(adapters={}), SimpleNamespace(tokenizer=None)
        _announce(SimpleNamespace(name="m", info=info, link=link, admission=admission), listener)
    assert "\nRunner: one path\nRunner: another\n" in capsys.readouterr().out


def test_a_busy_port_fails_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "choose another --port" in failure_of(tmp_path, "--port", busy.getsockname()[1])


def test_a_folder_that_is_no_model_is_named(tmp_path):
    assert "config.json" in failure_of(tmp_path)


def test_the_runners_refusal_reaches_the_terminal(tmp_path):
    assert "--context-length" in failure_of(write_random_checkpoint(tmp_path, "granitemoe"), "--context-length", 10**6)
