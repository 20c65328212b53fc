import pytest

from kt_service.common import progress


@pytest.mark.parametrize(("seconds", "shares"), [(0, ["25%", "50%", "75%", "100%"]), (1000, ["100%"])])
def test_a_log_gets_a_line_now_and_then(monkeypatch, capsys, seconds, shares):
    monkeypatch.setattr(progress, "LINE_SECONDS", seconds)
    assert list(progress.with_progress(iter("abcd"), "Loading", 4)) == list("abcd")
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == shares


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert list(progress.with_progress(iter("abcd"), "Loading", 4)) == list("abcd")
    assert "━" in capsys.readouterr().err
