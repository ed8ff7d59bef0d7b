"""What the producer and the operator do. Each function makes one round of its calls."""

from chaos import bank, calls, flows, jobs, rooms, talks

from tickwright.messages import (
    ActorNotFound,
    ActorStopped,
    AskTimeout,
    DrainNode,
    Missed,
    NodeNotFound,
    RelocateSpot,
    RelocationError,
    SpotNotFound,
    StoreUnavailable,
    Timer,
)

_MAY_BE_REFUSED = (ActorNotFound, ActorStopped, NodeNotFound, RelocationError, SpotNotFound)


def attempt(call, *args, **options):
    try:
        return "ok", call(*args, **options)
    except (StoreUnavailable, AskTimeout):
        return "unknown", None


def command(world, node, message):
    try:
        attempt(world.client.nodes.ask, node, None, message, timeout=3)
    except _MAY_BE_REFUSED as error:
        world.trace(world.producer, "refused:", error)


def timers(world, number):
    names, delay = range(number * 3, number * 3 + 3), world.random.random()
    due = world.loop.seconds + delay
    new = [Timer("work", f"t{n}", delay=delay, payload=f"t{n}") for n in names]
    outcome, _ = attempt(world.client.timers.set_many, new)
    world.note("timers", outcome, names.start, names.stop, due)


def changes(world, number):
    timers, key, delay = world.client.timers, f"c{number}", world.random.random() / 5

    def submit(name):
        due = world.loop.seconds + delay
        outcome, _ = attempt(timers.set, "work", key, delay=delay, payload=name)
        world.note("submitted", outcome, name, due)

    submit(key)
    world.producer.sleep(world.random.random() / 5)
    if number % 2:
        world.note("cancelled", *attempt(timers.cancel, "work", key), key)
    else:
        submit(f"{key}+")
        world.note("replaced", key, f"{key}+")


def ordered(world, number):
    for each in range(number * 3, number * 3 + 3):
        name, due, kind = f"o{each}", world.loop.seconds, "flaky" if each % 7 == 3 else ""
        publish = world.client.backlog.publish
        while attempt(publish, "work", f"order{number % 2}", name, id=name, kind=kind)[0] != "ok":
            world.producer.sleep(0.05)
        world.note("submitted", "ok", name, due)


def transactions(world, number):
    within = world.outbox.within(world.network.app)
    for each in range(number * 2, number * 2 + 2):
        within.publish("relayed", f"order-x{each % 3}", f"x{each}")
        world.note("submitted", "ok", f"x{each}", world.loop.seconds)


def poison(world, number):
    if number % 5 == 0:
        name, due = f"poison{number}", world.loop.seconds
        world.note("submitted", attempt(world.client.backlog.publish, "work", name)[0], name, due)


def job(world, number):
    jobs.submit(
        world.client,
        number,
        attempt,
        world.note,
        lambda: world.producer.sleep(world.random.random() / 10),
    )


def functions(world, number):
    calls.submit(world.client, number, attempt, world.note, lambda: world.producer.sleep(0.05))


def workflows(world, number):
    def sleep():
        world.producer.sleep(world.random.random() ** 2 / 5)

    flows.submit(world.client, number, attempt, world.note, sleep)


def pauses(world, number):
    jobs.pause_for_a_while(
        world.client,
        world.random.randrange(4),
        attempt,
        world.note,
        lambda: world.producer.sleep(world.random.random()),
    )


def mail(world, number):
    rooms.send(world.client, world.random.choice(world.rooms), number, attempt, world.note, 0.5)


def watch(world, room):
    """Until the run ends."""
    while True:
        try:
            with world.inspector.spots.watch(room) as values:
                for value in values:
                    if not isinstance(value, Missed):
                        world.note("broadcast", room, value[1])
        except StoreUnavailable:
            world.operator.sleep(0.1)


def payments(world, number):
    bank.pay(world.client, number, attempt)


def talking(world, number):
    talks.say(world.client, number, attempt, world.note, world.random.choice([0.005, 0.1, 1]))


def moves(world, number):
    ids = world.rooms + bank.WALLETS * world.has_bank + talks.TALKS * world.has_talks
    room, target = world.random.choice(ids), world.random.choice([None, *world.nodes])
    if owner := attempt(world.client.spots.locate, room)[1]:
        timeout = world.random.choice([0.001, 0.02, 0.3, 2])
        command(world, owner, RelocateSpot(room, target, timeout=timeout))


def drain(world, node):
    node.drained = True
    command(world, node.name, DrainNode())


WORK = (timers, changes, ordered, poison, mail, mail, moves, job, job, job, pauses, transactions)
WORK += (payments, payments, functions, functions, workflows, workflows, talking, talking)
# Of these, the checker can tell what a store may have lost that has lost confirmed calls.
WORK_BESIDE_A_STANDBY = (timers, ordered, mail, mail, mail, moves)
