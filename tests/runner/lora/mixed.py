"""Batches in which each text has an adapter of its own, or none."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from tests.support.loops import load


def load_all(loop, folders):
    for name, folder in folders.items():
        load(loop, name, folder)


@contextmanager
def taking(loop, adapters):
    """Inside it, the parity test's text n takes adapter n."""
    add = loop.add
    with patch.object(loop, "add", lambda request: add(replace(request, adapter=adapters[int(request.id)]))):
        yield
