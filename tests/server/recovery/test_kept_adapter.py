import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from kt_service.common.errors import RequestError
from kt_service.server.adapter_keeper import KeptAdapter

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters["first"], tmp_path / "an adaptér")


@pytest.fixture
def full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def overwrite(folder):
    (folder / WEIGHTS).write_bytes(b"a later checkpoint")


def rename_over(folder):
    (folder / "next").write_bytes(b"a later checkpoint")
    (folder / "next").replace(folder / WEIGHTS)


def assert_outlasts(change, folder):
    expected, kept = contents(folder), KeptAdapter(str(folder))
    kept.secure()
    change(folder)
    with kept.as_folder() as restored:
        assert contents(restored) == expected
    assert not os.path.exists(restored)


@pytest.mark.parametrize("change", [overwrite, rename_over, shutil.rmtree])
def test_it_outlasts_its_files_and_then_leaves_nothing(folder, change):
    descriptors = len(os.listdir("/proc/self/fd"))
    assert_outlasts(change, folder)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("change", [rename_over, shutil.rmtree])
def test_without_room_for_a_copy_the_open_originals_serve(folder, change, full_disk, capsys):
    assert_outlasts(change, folder)
    assert "set TMPDIR" in capsys.readouterr().err


def test_without_room_an_overwritten_one_is_not_restored(folder, full_disk):
    with pytest.raises(RequestError, match="have changed since"):
        assert_outlasts(overwrite, folder)


@pytest.mark.parametrize("change", [overwrite, rename_over])
def test_one_that_changed_during_its_load_is_not_restored(folder, change):
    kept = KeptAdapter(str(folder))
    change(folder)
    kept.secure()
    with pytest.raises(RequestError, match="have changed since"), kept.as_folder():
        pass
