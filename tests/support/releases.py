"""Runs code on an earlier release, which comes from the repository's history."""

import os
import subprocess
import unittest

from helpers import ROOT

FORMAT_1, FORMAT_2 = "aff0c0e", "79d8cb8"


def check_out(commit, folder):
    """Returns the environment in which `tickwright` is that commit's."""
    command = ["git", "archive", commit]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        assert not os.environ.get("CI"), archive.stderr
        raise unittest.SkipTest(f"this is no clone with the commit {commit}")
    (folder / "tickwright").mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder / "tickwright", check=True)
    return os.environ | {"PYTHONPATH": str(folder)}
