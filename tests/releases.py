"""Runs code on an earlier release, which comes from the repository's history."""

import io
import os
import subprocess
import tarfile
import unittest
from pathlib import Path

FORMAT_1 = "aff0c0e"


def check_out(commit, folder):
    """Returns the environment in which `tickwright` is that commit's."""
    command = ["git", "archive", commit]
    archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        assert not os.environ.get("CI"), archive.stderr
        raise unittest.SkipTest(f"this is no clone with the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "tickwright", filter="data")
    return os.environ | {"PYTHONPATH": str(folder)}
