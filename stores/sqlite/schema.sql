-- The tables of format 1, on which format-2.sql builds.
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

CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    boot TEXT NOT NULL,
    until INTEGER NOT NULL,
    role TEXT NOT NULL,
    status TEXT NOT NULL
);

-- Replies, and control messages for nodes.
CREATE TABLE boxes (box TEXT NOT NULL, until INTEGER NOT NULL, body TEXT NOT NULL);
CREATE INDEX boxes_by_name ON boxes (box);

CREATE TABLE spots (
    id TEXT NOT NULL UNIQUE,
    type TEXT NOT NULL,
    owner TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    write INTEGER NOT NULL DEFAULT 0,
    offer TEXT NOT NULL DEFAULT '',
    note TEXT NOT NULL DEFAULT '',
    cursor INTEGER NOT NULL DEFAULT 0,  -- the last letter that the checkpoint has seen
    state TEXT NOT NULL
);
CREATE INDEX spots_by_owner ON spots (owner, type);

CREATE TABLE letters (
    spot TEXT NOT NULL,
    number INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (spot, number)
);

-- The spots that a boot should look at.
CREATE TABLE news (boot TEXT NOT NULL, spot TEXT NOT NULL, PRIMARY KEY (boot, spot)) WITHOUT ROWID;

-- Every node reads these counts every second, so they are kept rather than counted.
CREATE TABLE holdings (
    owner TEXT NOT NULL,
    type TEXT NOT NULL,
    spots INTEGER NOT NULL,
    PRIMARY KEY (owner, type)
) WITHOUT ROWID;
CREATE TRIGGER spot_created AFTER INSERT ON spots BEGIN
    INSERT INTO holdings VALUES (new.owner, new.type, 1) ON CONFLICT DO UPDATE SET spots = spots + 1;
END;
CREATE TRIGGER spot_moved AFTER UPDATE OF owner ON spots BEGIN
    INSERT INTO holdings VALUES (new.owner, new.type, 1) ON CONFLICT DO UPDATE SET spots = spots + 1;
    UPDATE holdings SET spots = spots - 1 WHERE owner = old.owner AND type = old.type;
    DELETE FROM holdings WHERE owner = old.owner AND type = old.type AND spots = 0;
END;
CREATE TRIGGER spot_deleted AFTER DELETE ON spots BEGIN
    UPDATE holdings SET spots = spots - 1 WHERE owner = old.owner AND type = old.type;
    DELETE FROM holdings WHERE owner = old.owner AND type = old.type AND spots = 0;
    DELETE FROM letters WHERE spot = old.id;
    UPDATE meta SET value = max(value, old.epoch) WHERE name = 'epoch';
END;

-- Small named records, such as TTL cursors and swept files, in spaces that one holder may write.
CREATE TABLE spaces (
    space TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    until INTEGER NOT NULL,
    version INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE records (
    space TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (space, name)
) WITHOUT ROWID;
