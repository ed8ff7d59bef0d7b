"""The application that the simulated nodes run. It logs what the chaos run's nodes do."""

import attrs
from chaos import bank, calls, flows, jobs, talks
from chaos.rooms import BaseRoom

from tickwright.actors import (
    ActorSystem,
    BacklogWorker,
    Outbox,
    OutboxRelay,
    ShardScanner,
    SpotHost,
    TaskWorker,
    every,
)
from tickwright.actors.client.connection.link import StoreLink
from tickwright.actors.runtime.waiting.waits import Reply
from tickwright.messages import NodeNameTaken
from tickwright.stores.outbox.table import SQLITE, OutboxTable

from .network import Connection, Session

LEASE = 2.0


class SimulatedSystem(ActorSystem):
    def __init__(self, network, process):
        self.network, self.process = network, process
        super().__init__("sqlite:///:memory:", node=process.name, clock=process.clock)

    def _new_link(self, url):
        self.connection = Connection(self.network, self.process, None)

        def open_store(url, now, on_wake):
            self.connection.on_wake = on_wake
            return self.connection

        return StoreLink(url, self.clock, self.process, open_store)


class SimulatedOutbox(Outbox):
    def _open(self, system):
        self.process = system.process
        return OutboxTable(SQLITE._replace(now="0"), "", Session(system.connection))

    def _new_id(self):
        return self.process.new_id(12)


@attrs.define
class Room(BaseRoom):
    @every(0.5)
    def step(self, tick):
        node, indices = self.context.resources, (tick.delivery_index, tick.scheduled_index)
        node.log("tick", self.id, self.context.epoch, *indices, tick.skipped)
        node.maybe_take_time()

    def on_message(self, number):
        node = self.context.resources
        if number == "poison":
            node.log("deadly letter", self.id)
            node.crash()
            node.process.sleep(1)
        turn = self.hear(number, node.process.new_id(6), node.log)
        if number is not None:
            node.maybe_take_time()
        return turn


class Node:
    def __init__(self, world, name):
        self.world, self.name, self.process = world, name, world.new_process(name)
        self.system = SimulatedSystem(world.network, self.process)
        self.up = self.drained = False
        self.stopping = Reply()  # answered with the stop's timeout
        self.process.start(self._main)

    def log(self, *what):
        self.world.log(self.process, *what)

    def crash(self):
        self.process.dead = True
        self.world.log_fault("crash", self.world.loop.seconds, self.process)

    def maybe_take_time(self):
        random = self.world.random.random
        if random() < self.world.slow_share:
            self.process.sleep(random() ** 3 * 0.8)

    def sample(self):
        stats = self.system.stats().values()
        fullest = max(each.mailbox_depth / each.mailbox_size for each in stats)
        running = max(each.details.get("running", 0) for each in stats)
        self.log("sample", fullest, running, sum(each.restarts for each in stats))

    def _work(self, batch):
        began = self.world.loop.seconds
        for task in batch:
            if batch.key.startswith("poison") or (task.kind == "flaky" and batch.attempt == 1):
                raise RuntimeError(task.kind)
            self.maybe_take_time()
            if batch.lost:
                return
            self.log("ran", batch.key, task.payload, batch.fence, began)
            batch.done(task)

    def _main(self):
        system = self.system
        limits = {"lease": LEASE, "attempts": 5, "backoff": 0.02, "interval": 1, "batch": 4}
        try:
            system.spawn(ShardScanner(interval=1))
            system.spawn(BacklogWorker("work", self._work, concurrency=2, **limits))
            system.spawn(
                BacklogWorker(
                    "jobs", jobs.handler(self.log, self.maybe_take_time), concurrency=2, **limits
                )
            )
            if self.world.has_functions:
                functions = calls.functions(self.log, self.maybe_take_time)
                system.spawn(TaskWorker(functions, concurrency=2, lease=LEASE))
            if self.world.has_workflows:
                is_new = self.world.loop.seconds > self.world.deploy_at
                functions = flows.functions(
                    self.log, self.maybe_take_time, lambda: self.process.new_id(6), is_new=is_new
                )
                system.spawn(TaskWorker(functions, concurrency=2, lease=LEASE))
            if self.world.has_talks:
                system.spawn(TaskWorker([talks.echo], concurrency=2, lease=LEASE))
            if self.world.has_outbox:
                system.spawn(OutboxRelay(SimulatedOutbox(system), interval=0.3))
                system.spawn(BacklogWorker("relayed", self._work, concurrency=2, **limits))
            world = self.world
            types = [Room, bank.NewWallet if world.loop.seconds > world.deploy_at else bank.Wallet]
            types.append(talks.Talk)
            system.spawn(
                SpotHost(types, durable=True, resources=self, lease=LEASE, **world.spot_options)
            )
        except NodeNameTaken:  # several renewals by the process before have landed late
            self.stopping.answer(5)
        else:
            self.up = True
            self.log("up", self.name)
        self.process.answered(self.stopping).block()
        self.up, began = False, self.world.loop.seconds
        self.sample()
        abandoned = system.stop(self.stopping.result()).abandoned
        self.log("down", self.name, abandoned)
        if abandoned:
            self.world.log_fault("cut short", began, self.process)
        else:
            self.process.sleep(0.01)
            left = [each.name for each in self.process.threads if each.is_alive()]
            if left != ["_main"]:
                self.log("error", f"threads are left after the stop: {left}")
        self.process.dead = True
