import django

from .models import Member

if django.VERSION >= (6,):
    from django.tasks import task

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

    @task(backend="at once")
    def of_another_backend():
        return "ran"
