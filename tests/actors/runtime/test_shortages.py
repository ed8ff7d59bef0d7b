"""A process that is out of threads or descriptors for a moment goes on afterwards."""

import subprocess

import pytest
import short_of
from helpers import Process, slow_on_each_store


@slow_on_each_store
@pytest.mark.parametrize("what", ["threads", "descriptors"])
def test_each_thread_start_and_each_open_fails_in_turn(store, what):
    with Process(short_of.__file__, store, what, stderr=subprocess.PIPE) as process:
        runs, errors = process.communicate(timeout=200)
    assert process.returncode == 0, f"in run {runs.split()[-1]}: {errors}"
    assert len(runs.split()) > 5
