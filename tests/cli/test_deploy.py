"""The unit and the Dockerfile, as far as they can be checked without running them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kt_service.cli.serve import _require_key, read_command_line

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "kt-serve.service"
    unit.write_text((ROOT / "deploy" / unit.name).read_text().replace("/opt/kt-service/bin/kt-serve", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_the_dockerfile_copies_what_exists_and_passes_flags_that_do():
    text = (ROOT / "deploy/Dockerfile").read_text()
    sources = [word for line in re.findall(r"^COPY (.*)", text, re.M) for word in line.split()[:-1]]
    assert "csrc" in sources and all((ROOT / source).exists() for source in sources)
    _, *flags = json.loads(re.findall(r"^ENTRYPOINT (.*)", text, re.M)[0])
    _, server = read_command_line([*flags, "model"])
    assert server.host == "0.0.0.0" and f"EXPOSE {server.port}\n" in text


def test_keys_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("KT_API_KEY", "plain")
    monkeypatch.setenv("KT_ADMIN_API_KEY", "admin")
    _, server = read_command_line(["model", "--admin-api-key", "flag"])
    assert (server.api_key, server.admin_api_key) == ("plain", "flag")


def test_the_image_starts_only_with_a_key_or_when_told_to(monkeypatch):
    def check(*flags):
        _require_key(read_command_line(["model", "--host", "0.0.0.0", *flags])[1])

    monkeypatch.delenv("KT_API_KEY", raising=False)
    check()  # outside the image
    for name, value in re.findall(r"^ENV (KT_\w+)=(.*)", (ROOT / "deploy/Dockerfile").read_text(), re.M):
        monkeypatch.setenv(name, value)
    check("--api-key", "a")
    check("--allow-no-key")
    command = [sys.executable, "-m", "kt_service.cli.serve", "model", "--admin-api-key", "b"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch("kt-serve: .*KT_API_KEY.*--allow-no-key\n", result.stderr)
