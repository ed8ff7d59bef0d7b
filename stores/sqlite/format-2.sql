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

-- Only the queues that have a setting, or whose ready keys are `sorted` by tenant. See turns.py.
CREATE TABLE queues (queue TEXT PRIMARY KEY, settings TEXT NOT NULL, sorted INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE paused (queue TEXT, tenant TEXT, PRIMARY KEY (queue, tenant)) WITHOUT ROWID;

-- A key has its tenant while it is sorted, and its `until` is then turns.SORTED. It also has it under
-- a lease that `tenant_running` counts.
ALTER TABLE keys ADD COLUMN tenant TEXT;
CREATE INDEX keys_sorted ON keys (queue, tenant, priority DESC, since, turn) WHERE until = 9000000000000000;
CREATE INDEX keys_running ON keys (queue, tenant, until) WHERE tenant IS NOT NULL AND fence IS NOT NULL;

-- The tenants that have a sorted key and are not paused. One at its limit waits `until` then.
CREATE TABLE turns (
    queue TEXT,
    tenant TEXT,
    priority INTEGER NOT NULL,  -- these three are those of its first key; or in a fair queue,
    since INTEGER NOT NULL,  -- 0, 0 and its place in the round
    turn INTEGER NOT NULL,
    until INTEGER,
    PRIMARY KEY (queue, tenant)
) WITHOUT ROWID;
CREATE INDEX turns_open ON turns (queue, priority DESC, since, turn) WHERE until IS NULL;
CREATE INDEX turns_waiting ON turns (queue, until) WHERE until IS NOT NULL;

-- The token buckets of rates. By `until` each is full again, and can go.
CREATE TABLE buckets (
    queue TEXT, tenant TEXT, tokens REAL NOT NULL, at INTEGER NOT NULL, until INTEGER NOT NULL,
    PRIMARY KEY (queue, tenant)
) WITHOUT ROWID;
CREATE INDEX buckets_by_age ON buckets (until);

-- What is known of a few entries. See notes.py.
CREATE TABLE notes (
    position INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    untried INTEGER,
    ended INTEGER,
    cancelled_under INTEGER,  -- the fence of the batch that it was in
    error TEXT,
    progress TEXT,
    result TEXT
);
CREATE INDEX notes_by_key ON notes (queue, key);
CREATE INDEX notes_cancelled ON notes (queue) WHERE cancelled_under IS NOT NULL;

-- Tasks that are done or cancelled, for the queue's `keep_done`.
CREATE TABLE kept (
    queue TEXT NOT NULL,
    key TEXT NOT NULL,
    id TEXT NOT NULL,
    until INTEGER NOT NULL,
    state TEXT NOT NULL,
    priority INTEGER NOT NULL,
    set_at INTEGER NOT NULL,
    due_at INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    progress TEXT,
    result TEXT,
    body TEXT NOT NULL,
    UNIQUE (queue, key, id)
);
CREATE INDEX kept_by_age ON kept (until);
CREATE INDEX dead_by_key ON dead (queue, key);

CREATE TABLE history (
    queue TEXT,
    minute INTEGER,
    published INTEGER NOT NULL DEFAULT 0,
    done INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    dead INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, minute)
) WITHOUT ROWID;
CREATE INDEX history_by_age ON history (minute);

-- See ../relayed.py.
CREATE TABLE receipts (sender TEXT PRIMARY KEY, number INTEGER NOT NULL, until INTEGER) WITHOUT ROWID;
CREATE INDEX receipts_by_age ON receipts (until) WHERE until IS NOT NULL;

-- A spot whose owner is `cluster.ASLEEP` is due at `wake_at`, or at once if that is 0.
ALTER TABLE spots ADD COLUMN wake_at INTEGER;
CREATE INDEX spots_by_alarm ON spots (type, wake_at) WHERE owner = '~' AND wake_at IS NOT NULL;
CREATE TRIGGER letter_posted AFTER INSERT ON letters BEGIN
    UPDATE spots SET wake_at = 0 WHERE id = new.spot AND owner = '~';
END;
CREATE TRIGGER spot_migrated AFTER UPDATE OF type ON spots BEGIN
    INSERT INTO holdings VALUES (new.owner, new.type, 1) ON CONFLICT DO UPDATE SET spots = spots + 1;
    UPDATE holdings SET spots = spots - 1 WHERE owner = old.owner AND type = old.type;
    DELETE FROM holdings WHERE owner = old.owner AND type = old.type AND spots = 0;
END;

-- See ../feeds.py.
CREATE TABLE feeds (spot TEXT PRIMARY KEY, made INTEGER NOT NULL, last INTEGER NOT NULL, until INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX feeds_by_age ON feeds (until);
CREATE TABLE feed_values (spot TEXT, number INTEGER, at INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (spot, number));
CREATE TRIGGER feed_lapsed AFTER DELETE ON feeds BEGIN
    DELETE FROM feed_values WHERE spot = old.spot;
END;

-- An upgraded store has `shared_until` in `meta`: until then, format-1 processes may use its timers.
