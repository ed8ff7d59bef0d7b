"""Ten threads; on SQLite, WAL with synchronous=NORMAL. It removes a job before it runs it."""

import time
from datetime import UTC, datetime, timedelta

from apscheduler.jobstores.redis import RedisJobStore
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from sqlalchemy import create_engine, event

DONE = []


def job(key):
    DONE.append(key)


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
        self.close = self.scheduler.shutdown

    def set(self, key, delay):
        at = datetime.now(UTC) + timedelta(seconds=delay)
        self.scheduler.add_job(job, "date", [key], run_date=at, id=key, replace_existing=True)

    def waiting(self):
        return len(self.scheduler.get_jobs())

    def drain(self, done, count):
        self.scheduler.resume()
        while len(DONE) < count or self.waiting():
            time.sleep(0.005)
        done += DONE
        return time.perf_counter()
