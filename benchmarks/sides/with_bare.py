"""The limit: the store alone, with a row or two keys a job, and no order, leases or threads."""

import sqlite3
import time

import psycopg
import redis

SET = """for i = 2, #ARGV do
  redis.call('HSET', KEYS[1], ARGV[i], 'null') redis.call('ZADD', KEYS[2], ARGV[1], ARGV[i])
end"""
TAKE = """local keys = redis.call('ZRANGE', KEYS[2], 0, 999)
if #keys == 0 then return keys end
redis.call('HDEL', KEYS[1], unpack(keys)) redis.call('ZREM', KEYS[2], unpack(keys))
return keys"""
SCHEMA = """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE timers (key TEXT PRIMARY KEY, due, payload) WITHOUT ROWID;
CREATE INDEX by_due ON timers (due)"""
DELETE = """DELETE FROM timers
WHERE key IN (SELECT key FROM timers ORDER BY due LIMIT 1000)
RETURNING key"""
IN_POSTGRES = """CREATE TABLE timers (key text PRIMARY KEY, due float8, payload text);
CREATE INDEX by_due ON timers (due)"""
UPSERT = """INSERT INTO timers SELECT unnest(%s::text[]), %s, 'null'
ON CONFLICT (key) DO UPDATE SET due = excluded.due"""


class Side:
    def open(self, store):
        if store.startswith("sqlite"):
            file = sqlite3.connect(store.removeprefix("sqlite:///"))
            file.executescript(SCHEMA)

            def put(due, keys):
                with file:
                    file.executemany(
                        "REPLACE INTO timers VALUES (?, ?, 'null')", [(k, due) for k in keys]
                    )

            def take():
                with file:
                    return [key for (key,) in file.execute(DELETE)]

            self.put, self.take = put, take
            self.waiting = lambda: file.execute("SELECT count(*) FROM timers").fetchone()[0]
        elif store.startswith("postgres"):
            run = psycopg.connect(store, autocommit=True).execute
            run(IN_POSTGRES)
            delete = DELETE.replace("key IN (SELECT key", "ctid = ANY(ARRAY(SELECT ctid")
            self.put = lambda due, keys: run(UPSERT, (keys, due))
            self.take = lambda: [key for (key,) in run(delete.replace("1000)", "1000))"))]
            self.waiting = lambda: run("SELECT count(*) FROM timers").fetchone()[0]
        else:
            client = redis.Redis.from_url(store, decode_responses=True)
            put, take = client.script_load(SET), client.script_load(TAKE)
            self.put = lambda due, keys: client.evalsha(put, 2, "timers", "due", due, *keys)
            self.take = lambda: client.evalsha(take, 2, "timers", "due")
            self.waiting = lambda: client.zcard("due")

    def set(self, key, delay):
        self.put(time.time() + delay, [key])

    def set_many(self, keys, delay):
        for start in range(0, len(keys), 1000):
            self.put(time.time() + delay, keys[start : start + 1000])

    def publish_many(self, keys):
        self.set_many(keys, 0)

    def work(self, job, at_once):
        while keys := self.take():
            for key in keys:
                job(key)
