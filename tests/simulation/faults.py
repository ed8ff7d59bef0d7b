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
