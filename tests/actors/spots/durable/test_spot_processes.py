"""Durable spots in real processes, which are restarted, killed and paused."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from typing import NamedTuple

import pytest
import spot_node
from helpers import Process, each_kind_of_store, in_thread, slow_on_each_store, until
from inside import sqlite_of
from servers import Proxy
from spot_node import Room

from tickwright.messages import GetStats, RelocateSpot, TickwrightError


class Turn(NamedTuple):
    at: float
    node: str
    epoch: int
    number: int


@pytest.fixture
def start(store, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*names, lease=10, store=store):
            args = (spot_node.__file__, store)
            nodes = [Process(*args, n, lease, tmp_path, stdin=subprocess.PIPE) for n in names]
            for node in nodes:
                stack.enter_context(node)
            assert [node.stdout.readline() for node in nodes] == ["ready\n"] * len(nodes)
            return nodes

        yield start


@pytest.fixture
def turns(tmp_path):
    def read(wanted):
        found = defaultdict(list)
        for path in tmp_path.glob("*.turns"):
            for line in path.read_text().split("\n")[:-1]:
                at, id, epoch, kind, number = line.split()
                if kind == wanted:
                    found[id].append(Turn(float(at), path.stem, int(epoch), int(number)))
        return {id: sorted(some) for id, some in found.items()}

    return read


def stop(node):
    node.stdin.close()
    assert node.wait(30) == 0


def freeze(node, store):
    """Not while it has SQLite's write lock, as then all the others would stand still too."""
    with contextlib.ExitStack() as stack:
        if store.startswith("sqlite"):
            stack.enter_context(sqlite_of(store)).execute("BEGIN IMMEDIATE")
        node.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, node.pid, os.WSTOPPED)


def populate(spots, count):
    for number in range(count):
        spots.tell(str(number), None, start=Room())


@slow_on_each_store
@pytest.mark.thorough
def test_a_rolling_restart_loses_and_repeats_nothing(start, turns, new_system):
    nodes, spots = start(*"abc"), new_system(clock=None).spots
    populate(spots, 1000)
    done, sent = threading.Event(), defaultdict(list)

    def send():
        for number in itertools.takewhile(lambda _: not done.wait(0.002), itertools.count()):
            spots.tell(id := str(number % 50), number)
            sent[id].append(number)

    sender = in_thread(send)
    for index, name in enumerate("abc"):
        stop(nodes[index])
        nodes[index : index + 1] = start(name)
    done.set()
    sender.result(20)
    assert {id: spots.ask(id, None) for id in sent} == {id: len(sent[id]) for id in sent}
    restarted = time.monotonic()
    until(lambda: sum(some[-1].at > restarted for some in turns("tick").values()) == 1000)
    for node in nodes:
        stop(node)
    for some in turns("tick").values():
        assert [turn.number for turn in some] == list(range(1, len(some) + 1))
        assert some[-1].epoch > 1
    assert {id: [turn.number for turn in some] for id, some in turns("mail").items()} == sent


@each_kind_of_store
@pytest.mark.thorough
def test_failover_after_a_kill_and_after_a_pause(start, turns, new_system, store):
    lease, client = 2, new_system(clock=None)
    a, b, _ = start(*"abc", lease=lease)
    populate(client.spots, 300)

    def all_tick_again(since, *without):
        def resumed():
            after = ([t for t in some if t.at > since] for some in turns("tick").values())
            firsts = [next((t.at for t in some if t.node not in without), None) for some in after]
            return len(firsts) == 300 and None not in firsts

        until(resumed)

    all_tick_again(0)
    a.kill()
    all_tick_again(time.monotonic(), "a")
    assert [node.spots for node in client.nodes.list()] == [150, 150]

    freeze(b, store)
    all_tick_again(time.monotonic(), "a", "b")
    before, woken = client.spots.list(), time.monotonic()
    b.send_signal(signal.SIGCONT)
    until(lambda: len(client.nodes.list()) == 2)
    until(lambda: client.nodes.ask("b", "spots", GetStats()).details["lost"] == 150)
    assert client.spots.list() == before
    late = [[t for t in some if t.node == "b" and t.at > woken] for some in turns("tick").values()]
    assert max(map(len, late)) <= 1 and sum(map(len, late)) <= 32  # those already admitted


@pytest.mark.parametrize("victim", ["a", "b"])
@pytest.mark.thorough
def test_a_node_is_killed_at_each_store_call_of_a_move(own_redis, start, turns, new_system, victim):
    client, (survivor,) = new_system(own_redis.url, clock=None), {"a", "b"} - {victim}
    start(survivor, store=own_redis.url)
    for failing in range(100):
        with Proxy(own_redis.port) as proxy:
            (doomed,), id = start(victim, lease=1, store=proxy.url), str(failing)
            client.spots.start(id, Room())
            client.spots.move(id, "a")

            def kill(doomed=doomed):
                doomed.kill()
                return "after"

            calls = proxy.fail_nth(failing, kill)
            with contextlib.suppress(TickwrightError):
                client.nodes.ask("a", None, RelocateSpot(id, "b", timeout=0.3), timeout=0.5)
            finished = len(calls) <= failing
            doomed.kill()
        killed = time.monotonic()
        until(lambda id=id, at=killed: [t for t in turns("tick").get(id, []) if t.at > at])
        assert client.spots.ask(id, 1) == 1 and client.spots.locate(id) == survivor
        client.spots.stop(id)
        some = turns("tick")[id]
        for earlier, later in itertools.pairwise(some):
            back_to_a_checkpoint = earlier.node == victim != later.node
            assert later.epoch >= earlier.epoch and later.number <= earlier.number + 1
            assert later.number > earlier.number or back_to_a_checkpoint
        if finished:
            break
    assert 2 <= failing < 99
