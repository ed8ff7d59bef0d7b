"""Runs a stateful property test, with the same steps each time."""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test


def check_model(make_machine, *, examples):
    quick = settings(
        max_examples=examples * int(os.environ.get("MORE_EXAMPLES", 1)),
        stateful_step_count=80,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink] if "SHRINK" in os.environ else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(make_machine, settings=quick)
