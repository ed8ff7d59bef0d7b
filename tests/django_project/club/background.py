from tickwright.actors import BacklogWorker

from .models import Member


def setup(system):
    system.spawn(BacklogWorker("plain", enrol))
    system.spawn(BacklogWorker("async", enrol_in_coroutine))


def enrol(batch):
    Member.objects.bulk_create(Member(name=task.payload) for task in batch)


async def enrol_in_coroutine(batch):
    await Member.objects.abulk_create([Member(name=task.payload) for task in batch])
