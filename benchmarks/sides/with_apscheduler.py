"""Ten threads; on SQLite, WAL with synchronous=NORMAL. It removes a job before it runs it."""

from datetime import UTC, datetime, timedelta

from apscheduler.jobstores.redis import RedisJobStore
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from sqlalchemy import create_engine, event

JOB = []


def job(key):
    JOB[0](key)


def tune(connection, _):
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")


class Side:
    def open(self, store):
        if store.startswith("sqlite"):
            engine = create_engine(store)
            event.listen(engine, "connect", tune)
            jobs = SQLAlchemyJobStore(engine=engine)
        else:
            jobs = RedisJobStore(host="127.0.0.1", port=int(store.rpartition(":")[2]))
        options = {"job_defaults": {"misfire_grace_time": None}, "timezone": UTC}
        self.scheduler = BackgroundScheduler(jobstores={"default": jobs}, **options)
        self.scheduler.start(paused=True)

    def set(self, key, delay):
        at = datetime.now(UTC) + timedelta(seconds=delay)
        self.scheduler.add_job(job, "date", [key], run_date=at, id=key, replace_existing=True)

    def waiting(self):
        return len(self.scheduler.get_jobs())

    def work(self, job, at_once):
        JOB.append(job)
        self.scheduler.resume()
