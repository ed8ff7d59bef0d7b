"""Four threads, no results; on SQLite, WAL with fsync off. It removes a task before it runs it."""

from datetime import UTC, datetime, timedelta

from huey import RedisHuey, SqliteHuey


class Side:
    def open(self, store):
        if store.startswith("sqlite"):
            self.huey = SqliteHuey(
                filename=store.removeprefix("sqlite:///"), results=False, fsync=False
            )
        else:
            self.huey = RedisHuey(url=store, results=False)

        @self.huey.task()
        def job(key):
            self.handler(key)

        self.job = job

    def set(self, key, delay):
        eta = datetime.now(UTC).replace(tzinfo=None) + timedelta(seconds=delay)
        task = self.job.s(key)
        task.eta = eta
        self.huey.add_schedule(task)

    def waiting(self):
        return self.huey.scheduled_count() + self.huey.pending_count()

    def work(self, job, at_once):
        self.handler = job
        often = {"initial_delay": 0.005, "max_delay": 0.005}
        self.huey.create_consumer(workers=4, periodic=False, **often).start()
