-- Times are microseconds since 1970. `key` is the tenant and the key, joined by a tab.

CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE timers (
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
    payload TEXT NOT NULL,
    PRIMARY KEY (queue, key, name)
) WITHOUT ROWID;
CREATE INDEX timers_by_due ON timers (due);

CREATE TABLE entries (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    priority INTEGER NOT NULL,
    set_at INTEGER NOT NULL,
    due_at INTEGER NOT NULL,
    repeats TEXT,  -- the name of the repeating timer that it came from
    body TEXT NOT NULL
);
CREATE INDEX entries_by_key ON entries (queue, key);
CREATE INDEX entries_by_timer ON entries (queue, key, repeats) WHERE repeats IS NOT NULL;

-- One row for each key that has entries. It is leased (fence), backing off (until), or ready.
CREATE TABLE keys (
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    size INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    since INTEGER NOT NULL,
    turn INTEGER NOT NULL,  -- orders those with the same `since`
    until INTEGER,
    fence INTEGER,
    held INTEGER NOT NULL DEFAULT 0,  -- the first this many entries are the batch
    attempt INTEGER NOT NULL DEFAULT 0,
    singly INTEGER NOT NULL DEFAULT 0,  -- the first this many are claimed one at a time
    crashed INTEGER NOT NULL DEFAULT 0,  -- 1 after a lease ran out, 2 while it runs alone
    PRIMARY KEY (queue, key)
) WITHOUT ROWID;
CREATE INDEX keys_ready ON keys (queue, priority DESC, since, turn) WHERE until IS NULL;
CREATE INDEX keys_leased ON keys (queue, until) WHERE fence IS NOT NULL;
CREATE INDEX keys_delayed ON keys (queue, until) WHERE fence IS NULL AND until IS NOT NULL;

CREATE TABLE dead (
    ref INTEGER PRIMARY KEY AUTOINCREMENT,
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    priority INTEGER NOT NULL,
    set_at INTEGER NOT NULL,
    due_at INTEGER NOT NULL,
    died_at INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    error TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX dead_by_queue ON dead (queue);

CREATE TABLE seen (id TEXT PRIMARY KEY, until INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX seen_by_age ON seen (until);
