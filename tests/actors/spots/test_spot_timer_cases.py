"""The cases are figures recorded from the managed timer of `@zlink-systems/framework` 0.10.0,
under a fake clock. A tick is [delivery, slot, skipped, started ms, delay ms].
"""

import json

import attrs
import pytest
from helpers import ROOT

from tickwright.actors import Spot, SpotHost, every
from tickwright.messages import CaptureSpot, CommitRelocation, RestoreSpot, SpotState, StartSpot

CASES = (ROOT / "tests/data/spot_timer_cases.jsonl").read_text().splitlines()


@pytest.mark.parametrize("manner", ["plain", "async"])
@pytest.mark.parametrize("number", range(len(CASES)))
def test_case(new_system, clock, number, manner):
    case, ticks, captures = json.loads(CASES[number]), [], []
    options = {key: case[key] for key in ("overrun", "max_catch_up", "stop_on_error")}

    def handle(self, tick):
        times = [round(tick.started_elapsed * 1000), round(tick.delay * 1000)]
        ticks.append([tick.delivery_index, tick.scheduled_index, tick.skipped, *times])
        clock.jump(case["slow_ms"].get(str(tick.delivery_index), 0) / 1000)
        if tick.delivery_index in case["raises"]:
            raise RuntimeError

    async def handle_async(self, tick):
        handle(self, tick)

    @attrs.define
    class Beat(Spot):
        step = every(case["period_ms"] / 1000, **options)(
            handle if manner == "plain" else handle_async
        )

    here, there = (new_system().spawn(SpotHost([Beat])) for _ in range(2))
    here.ask(StartSpot("s", Beat()))
    for action, ms in case["steps"]:
        if action == "advance":
            clock.advance(ms / 1000)
        elif action == "stall":
            clock.jump(ms / 1000)
        else:
            state = SpotState.from_json(here.ask(CaptureSpot("s")).to_json())
            (timer,) = state.timers
            due = timer.next_due_at_unix_ms - timer.started_at_unix_ms
            captures.append([timer.delivery_index, timer.last_scheduled_index, due])
            clock.jump(ms / 1000)
            there.ask(RestoreSpot(state))
            here.ask(CommitRelocation("s"))
            here, there = there, here
    assert ticks == case["ticks"]
    assert captures == case["captures"]
