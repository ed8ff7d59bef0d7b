"""The simulation's own promises. `make simulate` runs its seeds."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT, WITH_SUPPORT

from simulation.planted import PLANTED

PAGE = ROOT / "docs/simulation.md"


def simulate(*arguments, **env):
    command = [sys.executable, "-m", "simulation.run", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT / "tests", env=WITH_SUPPORT | env, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.thorough) for n in (2, 3))]
)
def test_one_seed_gives_one_history_whatever_the_hash_seed(seed):
    runs = [simulate("--replay", seed, PYTHONHASHSEED=each) for each in ("1", "2")]
    first, second = (run.stdout.splitlines()[:-1] for run in runs)  # the last has the real time
    assert [run.returncode for run in runs] == [0, 0]
    assert len(first) > 500 and first == second


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["ack_before_the_handler", "checkpoint_without_its_cursor"])
def test_a_planted_fault_is_found_and_its_seed_replays_it(fault):
    found = simulate("--plant", fault, "--jobs", 1)
    verdict, *_, command, _ = found.stdout.splitlines()
    replayed = simulate(*re.search(r'ARGS="(.*)"', command)[1].split())
    assert found.returncode == replayed.returncode == 1
    assert " breaks " in verdict and verdict in replayed.stdout.splitlines()


def test_the_manual_has_each_planted_fault():
    assert re.findall(r"^\| `(\w+)`", PAGE.read_text(), re.MULTILINE) == list(PLANTED)
