-- What SQLite adds to ../sql/schema.sql.

-- The count of shards, the last fence, and the last of all other numbers.
CREATE TABLE IF NOT EXISTS meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE waiting_timers (
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    due INTEGER NOT NULL,
    set_at INTEGER NOT NULL,
    first_set_at INTEGER,  -- NULL until it is set again
    max_wait INTEGER,
    priority INTEGER NOT NULL,
    every INTEGER,
    cron TEXT,
    content TEXT NOT NULL,  -- empty if it is big: see big_timers.py
    PRIMARY KEY (queue, key, name)
) WITHOUT ROWID;
CREATE INDEX waiting_timers_by_due ON waiting_timers (due);

CREATE TABLE big_contents (
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    size INTEGER NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (queue, key, name)
);

CREATE INDEX queued_tasks_by_id ON queued_tasks (queue, key, id);

-- A health check writes here, to see whether there is room.
CREATE TABLE IF NOT EXISTS probe (id INTEGER PRIMARY KEY, filler BLOB);
