import numpy as np
import pytest

from kt_service.runner.offload.placement import Profile

VERSION_1 = '{"version": 1, "rates": [[0.5, 0.0, 1.0], [0.25, 0.125, 0.000001]]}'
RATES = np.array([[0.5, 0, 1], [0.25, 0.125, 1e-6]])


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_version_1_opens(tmp_path, start):
    (tmp_path / "profile.json").write_text(f"{start}{VERSION_1}\r\n", encoding="utf-8")
    assert (Profile(tmp_path / "profile.json").load((2, 3)) == RATES).all()


def test_what_is_saved_comes_back_and_nothing_else_is_left(tmp_path):
    profile = Profile(tmp_path / "new" / "profile.json")
    assert profile.load((2, 3)) is None
    profile.save(RATES)
    assert (profile.load((2, 3)) == RATES).all() and list(profile.path.parent.iterdir()) == [profile.path]


@pytest.mark.parametrize(
    "text", ["", "[]", VERSION_1[:40], VERSION_1.replace("0.5", "NaN"), '{"version": 1, "rates": [[1]]}', "{}"]
)
def test_a_damaged_profile_is_named_and_replaced(tmp_path, capsys, text):
    profile = Profile(tmp_path / "profile.json")
    profile.path.write_text(text)
    assert profile.load((2, 3)) is None and str(profile.path) in capsys.readouterr().err
    profile.save(RATES)
    assert profile.load((2, 3)) is not None


def test_a_later_releases_profile_is_left_alone(tmp_path, capsys):
    profile = Profile(tmp_path / "profile.json")
    profile.path.write_text('{"version": 2}')
    assert profile.load((2, 3)) is None and "later release" in capsys.readouterr().err
    profile.save(RATES)
    assert profile.path.read_text() == '{"version": 2}'


def test_a_cache_that_cannot_be_written_warns_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    profile = Profile(tmp_path / "file" / "profile.json")
    profile.save(RATES)
    profile.save(RATES)
    assert capsys.readouterr().err.count("XDG_CACHE_HOME") == 1
