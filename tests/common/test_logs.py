"""What a program that embeds the package sees of its messages."""

import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys
{before}
from kt_service.common.progress import logger, with_progress
{after}
list(with_progress("a", "Loading", 1))
logger.warning("mind this")
"""
OWN_HANDLER = "logging.getLogger({!r}).addHandler(logging.StreamHandler(sys.stdout))"


def first_words(before="", after=""):
    """Of the lines on stdout, and of those on stderr."""
    program = PROGRAM.format(before=before, after=after)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return [[line.split()[0] for line in text.splitlines()] for text in (result.stdout, result.stderr)]


def test_progress_and_warnings_show_without_any_setup():
    assert first_words() == [[], ["Loading:", "warning:"]]


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_setup_wins(when):
    for name in ("", "kt_service"):
        assert first_words(**{when: OWN_HANDLER.format(name)}) == [["Loading:", "mind"], []]
    assert first_words(**{when: "logging.getLogger('kt_service').setLevel('WARNING')"}) == [[], ["warning:"]]
