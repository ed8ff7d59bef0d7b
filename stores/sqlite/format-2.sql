-- What format 2 adds to schema.sql. A format-1 process that has the file open can go on using it.

-- `keys.crashed` may have 4 added: a graceful stop has abandoned the batch, so if its lease runs
-- out, the attempt is given back.

-- A health check writes here, to see whether there is room.
CREATE TABLE probe (id INTEGER PRIMARY KEY, filler BLOB);

-- The big payloads of timers, whose `timers.payload` is then empty. See payloads.py.
CREATE TABLE payloads (
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    size INTEGER NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (queue, key, name)
);

-- An upgraded store has `shared_until` in `meta`: until then, format-1 processes may use its timers.
