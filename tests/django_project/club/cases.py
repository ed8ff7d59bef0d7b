"""These run under Django's own test runner."""

import io
import json
import math
import os
import sys
import unittest
from contextlib import redirect_stdout, suppress
from datetime import date, timedelta

import django
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Q
from django.db.models.signals import post_delete
from django.test import Client, TestCase, TransactionTestCase
from django.utils import timezone

from tickwright.actors import ActorSystem, TtlExpirer
from tickwright.hosts.django import manual_node, model_shape, outbox, system
from tickwright.messages import DashboardAction, ExpireAll, InvalidType, InvalidValue

from . import tasks
from .models import Badge, Debt, DebugNote, Member, Note, Post, Reply, Review

DAY = timedelta(days=1)


def names():
    return list(Member.objects.order_by("id").values_list("name", flat=True))


class OnANode(TestCase):
    def setUp(self):
        self.clock = self.enterContext(manual_node())


class Dashboard(OnANode):
    def test_it_takes_a_permission_to_look_and_another_to_act(self):
        client, actions = Client(enforce_csrf_checks=True), []
        system.subscribe(actions.append, DashboardAction)
        pause, own = "/ops/jobs/do?action=pause&queue=q", {"Origin": "http://testserver"}
        self.assertEqual(client.get("/ops/jobs/").url, "/accounts/login/?next=/ops/jobs/")
        client.force_login(User.objects.create(username="customer"))
        self.assertEqual(client.post(pause, headers=own).status_code, 403)

        client.force_login(ann := User.objects.create(username="ann", is_staff=True))
        self.assertEqual(client.get("/ops/jobs/").status_code, 403)
        ann.user_permissions.add(Permission.objects.get(codename="view_dashboard"))
        self.assertContains(client.get("/ops/jobs/queue?queue=q"), "Largest tenants")
        self.assertEqual(client.post(pause, headers=own).status_code, 403)
        ann.user_permissions.add(Permission.objects.get(codename="change_dashboard"))
        self.assertEqual(client.post(pause).status_code, 403)
        self.assertFalse(system.backlog.settings("q").paused)
        form = "application/x-www-form-urlencoded"
        self.assertEqual(client.post(pause, "", form, headers=own).status_code, 303)
        self.clock.advance(0)
        self.assertEqual(actions, [DashboardAction("pause", {"queue": "q"}, 1, "ann")])
        client.force_login(User.objects.create(username="root", is_superuser=True))
        self.assertEqual(client.post(pause, "", form, headers=own).status_code, 303)


class Outbox(OnANode):
    def test_only_what_is_committed_runs(self):
        with suppress(KeyError), transaction.atomic():
            outbox.publish("plain", "k", "rolled back")
            raise KeyError
        with transaction.atomic():
            with self.assertRaises(InvalidType):
                outbox.publish("plain", "k", {1})
            outbox.publish("plain", "k", "first")
            outbox.within(connection).set("async", "k", delay=DAY, payload="a day later")
        self.assertEqual((names(), outbox.stats().waiting), ([], 2))
        self.clock.advance(0)
        self.assertEqual(names(), ["first"])
        self.clock.advance(DAY)
        self.assertEqual(names(), ["first", "a day later"])
        self.assertIsInstance(system, ActorSystem)

    async def test_from_a_coroutine(self):
        await outbox.publish.aio("plain", "k", "one")
        self.assertEqual((await outbox.stats.aio()).waiting, 1)
        await self.clock.advance.aio(0)
        self.assertEqual(await Member.objects.acount(), 1)
        with self.assertRaisesMessage(InvalidValue, "in setUp"), manual_node():
            pass

    def test_the_command_sees_the_outbox(self):
        outbox.publish("plain", "k")
        with redirect_stdout(io.StringIO()) as printed:
            call_command("tickwright", "outbox", "status", "--json")
        self.assertEqual(json.loads(printed.getvalue())["stats"]["waiting"], 1)


class Functions(OnANode):
    def test_our_own_task_is_found_and_commits_with_the_transaction(self):
        with suppress(KeyError), transaction.atomic():
            outbox.enqueue(tasks.welcome.bind("undone", date(2027, 1, 1)))
            raise KeyError
        ref = outbox.enqueue(tasks.welcome.bind("ada", date(2027, 1, 2)))
        self.clock.advance(0)
        self.assertEqual((ref.result(), names()), (date(2027, 1, 3), ["ada"]))

    def test_a_child_process_has_the_project(self):
        ref = outbox.enqueue(tasks.table_of_members.bind())
        self.clock.advance(0)
        self.assertEqual(ref.result(), "club_member")


class WithoutANode(TransactionTestCase):
    def test_a_request_starts_no_actor_and_the_migration_fits_the_model(self):
        with self.settings(ROOT_URLCONF=__name__), self.assertLogs("django.request"):
            self.client.get("/")
        self.assertEqual(system.stats(), {})
        call_command("makemigrations", "tickwright", check=True, verbosity=0)

    def test_with_real_commits(self):
        outbox.publish("plain", "k", "one")
        with manual_node():
            self.assertEqual(names(), ["one"])


urlpatterns = []


class Shapes(OnANode):
    def expire(self, shape, batch=3):
        return system.spawn(TtlExpirer([shape], batch=batch), name="ttl").ask(ExpireAll())

    def test_cascades_signals_and_protection(self):
        old, deleted = timezone.now() - 31 * DAY, []
        Member.objects.bulk_create(Member(name="old", joined_at=old) for _ in range(7))
        Badge.objects.create(member=Member.objects.create(name="é", joined_at=old))
        Debt.objects.create(member=Member.objects.create(name="indebted", joined_at=old))
        Member.objects.create(name="honorary", joined_at=old, is_honorary=True)
        Member.objects.create(name="new", joined_at=old + 2 * DAY)
        Member.objects.create(name="undated")
        post_delete.connect(note := lambda sender, **_: deleted.append(sender))
        self.addCleanup(post_delete.disconnect, note)
        options = {"keep": Q(is_honorary=True), "announce": "gone"}
        report = self.expire(model_shape(Member, created="joined_at", ttl=30 * DAY, **options))
        self.assertEqual((report.rows_examined, report.rows_expired), (12, 8))
        self.assertEqual(names(), ["indebted", "honorary", "new", "undated"])
        self.assertEqual((deleted.count(Member), deleted.count(Badge)), (8, 1))
        self.assertIn("Debt.member", system.health().problems[0])
        announced = [task.payload["name"] for task in system.backlog.list("gone")]
        self.assertEqual(sorted(announced), ["old"] * 7 + ["é"])

    def test_a_uuid_for_a_key(self):
        member, now = Member.objects.create(), timezone.now()
        Badge.objects.bulk_create(Badge(member=member, won_at=now - n * DAY) for n in range(10))
        report = self.expire(model_shape(Badge, created="won_at", ttl=3.5 * DAY))
        self.assertEqual((report.rows_expired, Badge.objects.count()), (6, 4))

    def test_a_date_of_the_last_change(self):
        now = timezone.now()
        for days in (1, 9):
            Member.objects.create(name=days, joined_at=now - 99 * DAY, seen_on=now - days * DAY)
        self.expire(model_shape(Member, created="joined_at", updated="seen_on", ttl=5 * DAY))
        self.assertEqual(names(), ["1"])

    def test_a_date_counts_from_its_end_and_a_placeholder_stays(self):
        today = timezone.now().date()
        for name, day in (("3", today - 3 * DAY), ("1", today - DAY), ("never", date.min)):
            Member.objects.create(name=name, seen_on=day)
        report = self.expire(model_shape(Member, created="seen_on", ttl=DAY))
        self.assertEqual((report.rows_unreadable, names()), (1, ["1", "never"]))
        self.assertIn("seen_on holds 0001-01-01", system.health().problems[0])

    def test_a_proxy_takes_only_its_own_rows(self):
        for kind in ("debug", "invoice"):
            Note.objects.create(kind=kind, at=timezone.now() - 9 * DAY)
        self.expire(model_shape(DebugNote, created="at", ttl=DAY))
        self.assertEqual([note.kind for note in Note.objects.all()], ["invoice"])

    def test_a_soft_deletion_is_not_announced(self):
        Note.objects.create(kind="invoice", at=timezone.now() - 9 * DAY)
        report = self.expire(model_shape(Note, created="at", ttl=DAY, announce="gone"))
        self.assertEqual((report.rows_expired, Note.objects.get().is_hidden), (0, True))
        self.assertEqual(list(system.backlog.list("gone")), [])

    def test_inherited_fields_are_announced(self):
        Review.objects.create(title="good", stars=5, at=timezone.now() - 9 * DAY)
        self.expire(model_shape(Review, created="at", ttl=DAY, announce="gone"))
        (task,) = system.backlog.list("gone")
        self.assertEqual((task.payload["title"], task.payload["stars"]), ("good", 5))

    def test_a_cascade_takes_no_new_row_of_the_model(self):
        old, new, parent = timezone.now() - 9 * DAY, timezone.now(), None
        for _ in range(7):
            parent = Post.objects.create(title="chain", at=old, parent=parent)
        first = Post.objects.create(title="first", at=old)
        second = Post.objects.create(title="second", at=old, parent=first)
        Post.objects.create(title="new", at=new, parent=second)
        quoted = Reply.objects.create(post=Post.objects.create(title="quoted", at=old))
        Post.objects.create(title="quoting", at=new, quotes=quoted)
        ref = system.spawn(TtlExpirer([model_shape(Post, created="at", ttl=DAY)], batch=4))
        dry = ref.ask(ExpireAll(dry_run=True))
        self.assertEqual(dry.cascades_to, {"club.Post": ("club.Reply", "club.Review")})
        for report in (dry, ref.ask(ExpireAll())):
            self.assertEqual((report.rows_expired, report.rows_protected), (7, 3))
        titles = [post.title for post in Post.objects.order_by("id")]
        self.assertEqual(titles, ["first", "second", "new", "quoted", "quoting"])

    def test_a_wrong_field_is_named(self):
        for field, cause in (("name", "is no DateTimeField"), ("x", "no field named 'x'")):
            with self.assertRaisesRegex(InvalidValue, cause):
                model_shape(Member, created=field, ttl=1)


@unittest.skipIf(django.VERSION < (6,), "django.tasks came with Django 6")
class Tasks(OnANode):
    def setUp(self):
        from django.tasks import signals

        super().setUp()
        self.signals = []
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(self.note)
            self.addCleanup(signal.disconnect, self.note)

    def note(self, task_result, **_):
        self.signals.append(task_result.status)

    def after(self, seconds, result):
        self.clock.advance(seconds)
        result.refresh()
        return result.status

    def test_a_task_from_its_call_to_its_result(self):
        from django.tasks.exceptions import TaskResultDoesNotExist

        with suppress(KeyError), transaction.atomic():
            rolled_back = tasks.enrol.enqueue("rolled back")
            raise KeyError
        result = tasks.enrol.using(run_after=self.clock.now() + DAY).enqueue("a", suffix="b")
        self.assertEqual(tasks.enrol.get_result(result.id), result)
        self.assertEqual((self.after(86399, result), names()), ("READY", []))
        self.assertEqual((self.after(1, result), names()), ("SUCCESSFUL", ["ab"]))
        self.assertEqual(result.return_value, {"id": Member.objects.get().id})
        self.assertEqual(result.worker_ids, [system.node])
        self.assertEqual({result.started_at, result.finished_at}, {result.enqueued_at + DAY})
        self.assertEqual(self.signals, ["READY", "READY", "RUNNING", "SUCCESSFUL"])
        self.clock.advance(2 * DAY)
        for id in (result.id, rolled_back.id, "\0", None):
            self.assertRaises(TaskResultDoesNotExist, tasks.enrol.get_result, id)

    def test_priorities_and_queues(self):
        system.backlog.pause("tasks.patient.default")
        for priority in (0, -5, 100):
            tasks.enrol.using(backend="patient", priority=priority).enqueue(str(priority))
        result = tasks.enrol.enqueue("in its own queue")
        self.clock.advance(0)
        self.assertEqual(system.backlog.list("tasks.mail")[0].key, result.id)
        system.backlog.resume("tasks.patient.default")
        self.clock.advance(0)
        self.assertEqual(names(), ["in its own queue", "100", "0", "-5"])

    async def test_async(self):
        await Member.objects.acreate()
        result = await tasks.count.aenqueue()
        await self.clock.advance.aio(0)
        await result.arefresh()
        self.assertEqual(result.return_value, 1)

    def test_retries_and_a_failure(self):
        with self.assertLogs("django.tasks", "ERROR") as logged, self.assertLogs("tickwright"):
            lucky, hopeless = tasks.flaky.enqueue(2), tasks.flaky.enqueue(3)
            self.assertEqual((self.after(0, lucky), len(lucky.errors)), ("READY", 1))
            self.assertEqual(self.after(60, lucky), "SUCCESSFUL")
        self.assertEqual((lucky.return_value, lucky.attempts, len(lucky.errors)), (lucky.id, 3, 2))
        self.assertEqual((self.after(0, hopeless), hopeless.attempts), ("FAILED", 3))
        self.assertEqual([error.exception_class for error in hopeless.errors], [KeyError] * 3)
        self.assertTrue(hopeless.errors[-1].traceback.endswith("KeyError: 3\n"))
        self.assertLess(hopeless.started_at, hopeless.finished_at)
        self.assertIn("KeyError: 3", logged.output[0])
        self.assertEqual(system.backlog.retry("tasks.patient.default"), 1)

    def test_a_result_that_is_no_json(self):
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("tickwright"):
            self.assertEqual(self.after(0, result := tasks.make_a_set.enqueue()), "FAILED")
        self.assertIs(result.errors[0].exception_class, TypeError)

    def test_what_djangos_own_backend_takes_comes_back_as_it_went(self):
        for value in ({17: 2, None: [{1.5: "x"}]}, [math.inf, {"pairs": []}], {"float": "1"}):
            result = tasks.echo.enqueue(value)
            self.assertEqual(self.after(0, result), "SUCCESSFUL")
            self.assertEqual((result.args, result.return_value), ([value], value))
        self.after(0, result := tasks.echo.enqueue(math.nan))
        self.assertTrue(math.isnan(result.return_value))

    def test_a_result_that_is_too_big_repeats_no_work(self):
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("tickwright"):
            self.assertEqual(self.after(600, result := tasks.enrol_and_boast.enqueue()), "FAILED")
        self.assertEqual((names(), result.attempts), (["once"], 1))
        self.assertEqual(system.backlog.dead("tasks.patient.default"), [])

    def test_a_group_of_exceptions_keeps_its_class(self):
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("tickwright"):
            self.assertEqual(self.after(0, result := tasks.fail_twice.enqueue()), "FAILED")
        self.assertIs(result.errors[0].exception_class, ExceptionGroup)
        self.assertIn("KeyError: 2", result.errors[0].traceback)

    def test_arguments_that_do_not_fit_are_refused_at_the_call(self):
        with self.assertRaisesMessage(TypeError, "club.tasks.enrol(): missing a required"):
            tasks.enrol.enqueue()

    def test_a_call_from_newer_code_waits_for_a_node_that_takes_it(self):
        for task in (tasks.echo, tasks.decorated):
            self.after(0, result := task.enqueue(1))
            (done,) = system.backlog.list("tasks.default", key=result.id)
            newer = done.payload | {"kwargs": {"locale": "de"}}
            with self.assertLogs("tickwright", "WARNING") as logged:
                system.backlog.publish("tasks.default", "b" * 32, newer, kind=done.kind)
                self.clock.advance(20)
            self.assertEqual((len(logged.records), logged.records[0].key), (1, "b" * 32))
            self.assertIn("unexpected keyword argument 'locale'", system.health().problems[0])
            self.assertEqual(task.get_result("b" * 32).attempts, 0)
            system.backlog.purge("tasks.default", "b" * 32)
            self.clock.advance(30)
            self.assertTrue(system.health().ok)

    def test_a_deferred_task_has_its_function_as_its_kind(self):
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("tickwright"):
            self.after(2, result := tasks.fail_twice.using(run_after=self.clock.now()).enqueue())
        (dead,) = system.backlog.dead("tasks.default")
        self.assertEqual((dead.kind, dead.key), ("club.tasks.fail_twice", result.id))

    def test_a_task_that_was_defined_for_another_backend(self):
        result = tasks.of_another_backend.using(backend="default").enqueue()
        self.assertEqual((self.after(0, result), result.return_value), ("SUCCESSFUL", "ran"))

    def test_using_takes_a_key_a_tenant_and_a_unique_name(self):
        once = tasks.echo.using(unique="u", tenant="acme")
        system.backlog.pause("tasks.default")  # as a unique task that has started takes one more
        results = [once.enqueue(1), once.enqueue(2), tasks.echo.using(key="k").enqueue(3)]
        self.assertEqual(tasks.echo.get_result(results[1].id).status, "READY")
        self.clock.advance(0)
        system.backlog.resume("tasks.default")
        self.clock.advance(0)
        self.assertEqual([tasks.echo.get_result(it.id).return_value for it in results], [1, 1, 3])
        stored = {(it.tenant, it.key) for it in system.backlog.list("tasks.default")}
        self.assertEqual(stored, {("acme", "#u"), ("", "k")})

    @unittest.skipIf(django.VERSION < (6, 1), "its @task takes no options of a backend's")
    def test_a_task_has_options_of_its_own(self):
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("tickwright"):
            self.assertEqual(self.after(60, result := tasks.fail_thrice.enqueue()), "FAILED")
        self.assertEqual(result.attempts, 3)
        self.assertEqual(self.after(0, result := tasks.in_a_child.enqueue({1: 2})), "SUCCESSFUL")
        self.assertEqual(result.return_value[1:], [result.id, {1: 2}])
        self.assertNotEqual(result.return_value[0], os.getpid())
        self.clock.advance(400 * DAY)
        self.assertEqual(names(), ["yearly"])

    def test_a_stored_name_imports_nothing(self):
        tasks.count.enqueue()
        self.clock.advance(0)
        (done,) = system.backlog.list("tasks.default")
        with self.assertLogs("tickwright", "WARNING"):
            for name in ("this.s", "sys.exit", "club.tasks.Member"):
                payload = done.payload | {"task": name}
                system.backlog.publish("tasks.default", name, payload, kind=name)
            self.clock.advance(1200)
        self.assertEqual(system.backlog.stats()["tasks.default"].depth, 3)
        waiting = "task 'this.s' of queue 'tasks.default' waits for a node"
        self.assertIn(waiting, " ".join(system.health().problems))
        self.assertNotIn("this", sys.modules)
