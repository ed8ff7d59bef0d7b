"""What goes wrong. Each function is given the world and a node that is up."""

from .network import FAILURES
from .nodes import LEASE
from .workload import attempt, drain


def crash(world, node):
    node.crash()


def stall(world, node):
    began, seconds = world.loop.seconds, world.random.uniform(0.1, 2 * LEASE)
    node.process.stalled_until = began + seconds
    world.operator.sleep(seconds)
    world.log_fault("stall", began, node.process)


def clock_step(world, node):
    if world.random.random() < 0.25:
        world.network.clock_step -= world.random.uniform(0, 3)
    else:
        node.process.skew = world.random.uniform(-2, 2)
    world.note("clock step", node.name, node.process.skew, world.network.clock_step)


def failing_calls(world, node):
    """For one node, for the producer, or for all."""
    random, began = world.random, world.loop.seconds
    everyone = [world.client, *(each.system for each in world.nodes.values())]
    systems = random.choice([[node.system], [node.system], [world.client], everyone])
    rate, failures = (
        random.choice([0.1, 0.3, 0.6, 1]),
        random.sample(FAILURES, random.randint(1, 3)),
    )
    for system in systems:
        system.connection.failure_rate, system.connection.failures = rate, failures
    world.operator.sleep(random.uniform(0.1, 1.5 * LEASE))
    for system in systems:
        system.connection.failure_rate = 0
        world.outages.append((system, began, world.loop.seconds))


def shortage(world, node):
    """Of threads, descriptors or both. A node that has just started has few of its threads yet."""
    random = world.random
    if random.random() < 0.5:
        node.stopping.answer(5)
        while (node := world.nodes[node.name]).stopping.done or not node.up:
            world.operator.sleep(0.01)
    process, connection, began = node.process, node.system.connection, world.loop.seconds
    process.is_out_of_threads, connection.is_out_of_descriptors = random.choice(
        [(True, False), (True, False), (False, True), (True, True)]
    )
    connection.listening &= not connection.is_out_of_descriptors
    world.operator.sleep(random.uniform(0.1, 1.5 * LEASE))
    process.is_out_of_threads = connection.is_out_of_descriptors = False
    world.outages.append((node.system, began, world.loop.seconds))
    world.log_fault("shortage", began, process)


def power_cut(world, node):
    """All nodes die, and the store loses what it hasn't synced."""
    synced_at, image = world.network.synced
    for each in world.nodes.values():
        each.crash()
    world.network.go_back_to(image)
    world.network.reopen()
    world.network.clock_step -= world.random.choice([0, 0, 2])
    world.note("fault", "power cut", synced_at, True, ["store"])


def standby_promoted(world, node):
    """It lags, so confirmed calls are lost. The nodes live on, with all that they knew."""
    network, random, began = world.network, world.random, world.loop.seconds
    if world.is_failing_over:
        return
    world.is_failing_over, image = True, network.image()
    world.operator.sleep(random.uniform(0, 1))
    network.is_down = True
    world.operator.sleep(random.uniform(1.2, 2 * LEASE))
    network.go_back_to(image)
    network.is_down = world.is_failing_over = False
    network.reconnect()
    world.note("rewound", began)
    world.note("fault", "standby promoted", began, True, ["store"])


def deploy(world, node):
    node.stopping.answer(world.random.choice([0, 0.3, 5, 5]))


def drain_and_deploy(world, node):
    drain(world, node)
    world.operator.sleep(world.random.random())
    node.stopping.answer(5)


def deadly_letter(world, node):
    if not world.poisoned:
        world.poisoned, room = True, world.random.choice(world.rooms)
        if attempt(world.inspector.spots.tell, room, "poison")[0] == "ok":
            world.note("poisoned", room)


FAULTS = (crash, stall, clock_step, failing_calls, failing_calls, deploy, drain_and_deploy)
FAULTS += (shortage, power_cut)
