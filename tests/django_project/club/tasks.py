import asyncio
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import django
from django.db import connection
from django.dispatch import receiver

from tickwright import actors

from .models import Member


@actors.task
def welcome(name: str, day: date) -> date:
    Member.objects.create(name=name)
    return day + timedelta(days=1)


@actors.task(process=True)
def table_of_members() -> str:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    return Member._meta.db_table


if django.VERSION >= (6,):
    from django.tasks import task
    from django.tasks.signals import task_finished

    @task(queue_name="mail")
    def enrol(name, *, suffix=""):
        return {"id": Member.objects.create(name=name + suffix).id}

    @task
    async def count():
        return await Member.objects.acount()

    @task(takes_context=True, backend="patient", queue_name="any")
    def flaky(context, failures):
        if context.attempt <= failures:
            raise KeyError(context.attempt)
        return context.task_result.id

    @task
    def make_a_set():
        return {1, object()}

    @task
    def echo(value):
        return value

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @task
    @logged
    def decorated(value):
        return value

    @task(backend="patient")
    def enrol_and_boast():
        Member.objects.create(name="once")
        return "x" * 2_000_000

    @task
    def fail_twice():
        raise ExceptionGroup("both", [KeyError(1), KeyError(2)])

    @task
    def enrol_and_wait(name):
        """Holds its connection until the file `go` is there, and then needs a new thread."""
        Member.objects.create(name=f"began {name}")
        while not os.path.exists("go"):
            time.sleep(0.02)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
        Member.objects.create(name=f"ended {name}")

    @task(backend="hurried")
    def charge_and_enrol():
        with open("charges", "a") as charges:
            charges.write("x")
        Member.objects.create(name="charged")

    @task(backend="hurried")
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            await Member.objects.acreate(name="cancelled")

    @task(backend="hurried")
    def dawdle():
        while not Member.objects.filter(name="dawdle FAILED").exists():
            time.sleep(0.02)
        Member.objects.create(name="dawdled")

    @receiver(task_finished)
    def note_the_end(task_result, **_):
        if task_result.backend == "hurried":
            Member.objects.create(name=f"{task_result.task.name} {task_result.status}")

    @task(backend="at once")
    def of_another_backend():
        return "ran"


if django.VERSION >= (6, 1):

    @task(attempts=3, backoff=1)
    def fail_thrice():
        raise KeyError

    @task(process=True, takes_context=True)
    def in_a_child(context, value):
        return [os.getpid(), context.task_result.id, value]

    @task(every=timedelta(days=365))
    def yearly():
        Member.objects.create(name="yearly")
