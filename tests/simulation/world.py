"""One seed's history: three to five nodes and a producer, under faults, and then healed."""

import itertools
import logging
import random
import reprlib

from chaos import bank, calls, checker, flows, jobs, talks

from tickwright.messages import ActorFailed, Event

from . import faults, workload
from .network import Network
from .nodes import LEASE, Node, Room, SimulatedOutbox, SimulatedSystem
from .scheduler import Loop, Process, running_process

SECONDS = 6  # of work and faults
PARKED = "tickwright.parked-mail"


class World(logging.Handler):
    def __init__(self, seed, *, verbose=False):
        super().__init__()
        self.random = choose = random.Random(seed)
        self.loop, self.history, self._verbose = Loop(choose), [], verbose
        self._brief = reprlib.Repr()
        self._brief.maxstring = self._brief.maxother = 400
        self._pids = itertools.count(1)
        self.network = Network(self.loop, self.trace)
        self.producer, self.operator = self.new_process("producer"), self.new_process("operator")
        self.client = SimulatedSystem(self.network, self.producer)
        self.inspector = SimulatedSystem(self.network, self.operator)  # whose calls never fail
        self.rooms = [f"room-{number}" for number in range(choose.randint(1, 4))]
        self.slow_share = choose.choice([0, 0.05, 0.3])  # of handlers that take their time
        self.deploy_at = self.loop.seconds + choose.uniform(0.1, SECONDS)  # of the new wallets
        self.spot_options = {
            "sleep_after": choose.choice([None, 0.05, 0.3, 1]),
            "rebalance": choose.random() < 0.5,
        }
        self.nodes = {name: Node(self, name) for name in "abcde"[: choose.choice([3, 3, 4, 5])]}
        self.outages, self.poisoned, self.is_failing_over = [], False, False
        # Each seed has its own few kinds of work and fault, and so goes deeper into those.
        self._work = choose.sample(workload.WORK, choose.randint(4, 8))
        self._faults = choose.sample(faults.FAULTS, choose.randint(1, 5))
        if (rare := choose.random()) < 0.03:
            self._faults = [faults.deadly_letter, faults.clock_step]
        elif rare < 0.13:
            self._work = workload.WORK_BESIDE_A_STANDBY
            self._faults = [faults.standby_promoted, faults.standby_promoted, faults.deploy]
        self.has_outbox = workload.transactions in self._work
        self.has_functions = workload.functions in self._work
        self.has_workflows = workload.workflows in self._work
        self.has_talks = workload.talking in self._work
        self.has_bank = workload.payments in self._work
        self.outbox = SimulatedOutbox(self.inspector)
        self.network.app.execute(self.outbox.ddl)
        if faults.power_cut in self._faults:
            self.network.keep_synced_images()

    def run(self):
        """Returns the cases against each rule that was broken."""
        logger = logging.getLogger("tickwright")
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG if self._verbose else logging.ERROR)
        self.operator.start(self._restart_nodes)
        story = self.operator.start(self._story)
        self.loop.run(until=lambda: not story.is_alive())
        logger.removeHandler(self)
        self.network.app.close()
        run = checker.Run(self.history)
        checker.check_cluster(run)
        return dict(run.violations)

    def new_process(self, name):
        return Process(self.loop, next(self._pids), name)

    def log(self, process, what, *details):
        self.history.append((self.loop.seconds, process.pid, what, *details))
        self.trace(process, what.upper(), *details)

    def note(self, *what):
        self.log(self.producer, *what)

    def log_fault(self, name, began, process):
        self.log(process, "fault", name, began, True, [process.pid])

    def trace(self, process, *words):
        if self._verbose:
            text = " ".join(w if isinstance(w, str) else self._brief.repr(w) for w in words)
            print(f"{self.loop.seconds:9.4f} {f'{process.name}#{process.pid}':11} {text}")

    def emit(self, record):
        """The product's log. An error that is no event, or an actor's failure, is a bug."""
        process, (first, *_) = running_process() or self.operator, record.args or [None]
        self.trace(process, record.getMessage())
        is_expected = isinstance(first, Event) and not isinstance(first, ActorFailed)
        if record.levelno >= logging.ERROR and not is_expected:
            self.log(process, "error", self.format(record))

    def _story(self):
        jobs.configure(self.inspector)
        self._wait(lambda: all(node.up for node in self.nodes.values()))
        for room in self.rooms:
            self.inspector.spots.start(room, Room())
            if workload.mail in self._work:
                self.operator.start(workload.watch, self, room)
        end = self.loop.seconds + SECONDS
        threads = [self.producer.start(self._repeat, job, end) for job in dict.fromkeys(self._work)]
        while self.loop.seconds < end:
            self.operator.sleep(self.random.expovariate(1.2))
            if up := [node for node in self.nodes.values() if node.up and not node.process.dead]:
                fault, node = self.random.choice(self._faults), self.random.choice(up)
                self.trace(self.operator, "BEGINS", fault.__name__, "at", node.name)
                threads.append(self.operator.start(fault, self, node))
        self._wait(lambda: not any(thread.is_alive() for thread in threads))
        self._take_stock()

    def _repeat(self, job, end):
        pause = 0.8 / self._work.count(job) ** 2
        for number in itertools.takewhile(lambda _: self.loop.seconds < end, itertools.count()):
            job(self, number)
            self.producer.sleep(self.random.random() * pause)

    def _restart_nodes(self):
        while True:
            self.operator.sleep(self.random.random())
            for name, node in self.nodes.items():
                if node.process.dead:
                    self.nodes[name] = Node(self, name)

    def _wait(self, condition, seconds=60):
        deadline = self.loop.seconds + seconds
        while not condition() and self.loop.seconds < deadline:
            self.operator.sleep(0.25)
        return self.loop.seconds < deadline

    def _take_stock(self):
        system = self.inspector

        def is_drained():
            is_relaying = self.network.app.execute("SELECT 1 FROM tickwright_outbox").fetchall()
            queues = system.backlog.stats().items()
            depths = [each.depth for name, each in queues if name not in (PARKED, bank.QUEUE)]
            return not (is_relaying or system.timers.stats().waiting or any(depths))

        if self.outages:  # for the calls that are yet to land
            self.operator.sleep(max(end for *_, end in self.outages) + 3.1 - self.loop.seconds)
        drained = self._wait(is_drained)
        for room in self.rooms:
            outcome, turn = workload.attempt(system.spots.ask, room, None, timeout=90)
            drained &= outcome == "ok"
            self.note("last turn", room, turn)
        drained &= self._wait(is_drained)
        self.note("drained", drained)
        self._wait(lambda: system.backlog.stats().get(PARKED) or not self.poisoned, LEASE)
        if self.has_bank:
            self._wait(lambda: bank.is_settled(system, 90))
            bank.take_stock(system, self.note, 90)
        if self.has_talks:
            self._wait(lambda: talks.is_settled(system, 90))
            talks.take_stock(system, self.note, 90)
        jobs.take_stock(system, self.note)
        numbers = [record[3] for record in self.history if record[2] == "call"]
        calls.take_stock(system, self.note, numbers)
        numbers = [record[3] for record in self.history if record[2] == "flow"]
        flows.take_stock(system, self.note, numbers)
        self.note("relayed in all", sum(m.published for m in system.backlog.history("relayed")))
        for task in system.backlog.dead("work"):
            self.note("dead", task.key, task.error)
        while batch := system.backlog.claim(PARKED):
            for task in batch:
                bank.note_set_aside(batch.key, task.payload, self.note)
        self._wait(lambda: not any(node.stopping.done for node in self.nodes.values()))
        for node in self.nodes.values():
            if node.up:
                node.sample()
        self._blame_outages()

    def _blame_outages(self):
        """Failed calls excuse a repeat only if they have cost a lease, or its holder's life."""
        for system, began, ended in self.outages:
            lost = [at for at in system.connection.lost_a_lease_at if began <= at <= ended + 5]
            if lost or system.process.dead:
                record = (max([ended, *lost]), system.process.pid, "fault", "failing calls")
                self.history.append((*record, began, True, [system.process.pid]))
