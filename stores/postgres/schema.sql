-- The tables of a PostgreSQL store, which began at format 2.
-- Times are microseconds since 1970. `key` is the tenant and the key, joined by a tab. Names sort by
-- their bytes. Payloads are bytea, as a damaged one must be kept: read one with convert_from(body, 'UTF8').

CREATE TABLE tickwright_store (
    id uuid PRIMARY KEY,  -- tells this store from one that was made in its place
    format int NOT NULL,
    shards int NOT NULL
);

-- Positions, fences, turns and the refs of dead letters.
CREATE SEQUENCE numbers;

CREATE TABLE timers (
    due bigint NOT NULL,
    set_at bigint NOT NULL,
    first_set_at bigint NOT NULL,
    max_wait bigint,
    every bigint,
    priority int NOT NULL,
    queue text COLLATE "C",
    key text COLLATE "C",
    name text COLLATE "C",
    cron text,
    payload bytea NOT NULL,
    PRIMARY KEY (queue, key, name)
);
CREATE INDEX timers_by_due ON timers (due, queue, key, name);

-- One row for each key that has entries. It is leased (fence), backing off (until), or ready.
-- Whoever changes a key's entries has locked this row. The columns are those of backlog_model.Key.
CREATE TABLE keys (
    since bigint NOT NULL,
    turn bigint NOT NULL,  -- orders those with the same `since`
    until bigint,
    fence bigint,
    claimed_at bigint,
    floor bigint NOT NULL DEFAULT 0,  -- no entry has a lower position, so no search passes dead rows
    size int NOT NULL,
    priority int NOT NULL,
    held int NOT NULL DEFAULT 0,
    attempt int NOT NULL DEFAULT 0,
    singly int NOT NULL DEFAULT 0,
    crashed bool NOT NULL DEFAULT false,
    alone bool NOT NULL DEFAULT false,
    abandoned bool NOT NULL DEFAULT false,
    cancelled bool NOT NULL DEFAULT false,
    has_priorities bool NOT NULL,  -- one of its entries may have another than 0
    queue text COLLATE "C",
    key text COLLATE "C",
    tenant text COLLATE "C",  -- only while it is sorted: see turns.py
    -- Most keys have one small entry, which is done at the first attempt. So a new key's first entry
    -- lies here, and moves to `entries` when anything else happens to it.
    first_position bigint,
    first_set_at bigint,
    first_due_at bigint,
    first_priority int,
    first_body bytea,
    PRIMARY KEY (queue, key)
);
CREATE INDEX keys_ready ON keys (queue, (-priority), since, turn) WHERE until IS NULL AND tenant IS NULL;
CREATE INDEX keys_sorted ON keys (queue, tenant, (-priority), since, turn) WHERE until IS NULL AND tenant IS NOT NULL;
CREATE INDEX keys_leased ON keys (queue, until) WHERE fence IS NOT NULL;
CREATE INDEX keys_running ON keys (queue, tenant, until) WHERE held > 0 AND tenant IS NOT NULL;
CREATE INDEX keys_delayed ON keys (queue, until) WHERE fence IS NULL AND until IS NOT NULL;
CREATE INDEX keys_cancelled ON keys (queue) WHERE cancelled;

-- An index takes rows of up to 2,704 bytes. These two refuse a long name as it comes in, with room
-- to spare for every index that it will be in later. No query uses them.
CREATE INDEX timers_fit ON timers (queue, key, name, repeat(' ', 100))
    WHERE octet_length(queue) + octet_length(key) + octet_length(name) > 2000;
CREATE INDEX keys_fit ON keys (queue, key, repeat(' ', 80)) WHERE octet_length(queue) + octet_length(key) > 2000;

CREATE TABLE entries (
    position bigint,
    set_at bigint NOT NULL,
    due_at bigint NOT NULL,
    priority int NOT NULL,
    ended bool NOT NULL DEFAULT false,
    untried bool NOT NULL DEFAULT false,
    queue text COLLATE "C",
    key text COLLATE "C",
    repeats text COLLATE "C",  -- the name of the repeating timer that it came from
    error text,
    progress text,
    result text,
    body bytea NOT NULL,
    PRIMARY KEY (queue, key, position)
);
CREATE INDEX entries_by_timer ON entries (queue, key, repeats, position) WHERE repeats IS NOT NULL;

CREATE TABLE dead (
    ref bigint DEFAULT nextval('numbers'),
    set_at bigint NOT NULL,
    due_at bigint NOT NULL,
    died_at bigint NOT NULL,
    priority int NOT NULL,
    attempts int NOT NULL,
    queue text COLLATE "C",
    key text COLLATE "C" NOT NULL,
    error text NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (queue, ref)
);
CREATE INDEX dead_by_key ON dead (queue, key, ref);

-- Tasks that are done or cancelled, for the queue's `keep_done`.
CREATE TABLE kept (
    until bigint NOT NULL,
    set_at bigint NOT NULL,
    due_at bigint NOT NULL,
    priority int NOT NULL,
    attempts int NOT NULL,
    queue text COLLATE "C",
    key text COLLATE "C",
    id_digest bytea,
    state text NOT NULL,
    progress text,
    result text,
    body bytea NOT NULL,
    PRIMARY KEY (queue, key, id_digest)
);
CREATE INDEX kept_by_age ON kept (until);

-- The digests of the ids that publishers have given.
CREATE TABLE seen (digest bytea PRIMARY KEY, until bigint NOT NULL);
CREATE INDEX seen_by_age ON seen (until);

-- Each connection counts in a row of its own, so that none waits for another. Later they are added up
-- in the row of writer 0.
CREATE TABLE history (
    queue text COLLATE "C",
    minute bigint,
    writer int DEFAULT pg_backend_pid(),
    published bigint NOT NULL DEFAULT 0,
    done bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0,
    dead bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, minute, writer)
);
CREATE INDEX history_by_age ON history (minute) WHERE writer = 0;
CREATE INDEX history_to_add_up ON history (minute) WHERE writer != 0;

-- Only the queues that have a setting or a paused tenant. With `sorts`, new keys get their tenant.
CREATE TABLE queues (queue text COLLATE "C" PRIMARY KEY, settings json NOT NULL, sorts bool NOT NULL);
CREATE TABLE paused (queue text COLLATE "C", tenant text COLLATE "C", PRIMARY KEY (queue, tenant));

-- These two are described in ../turns.py. Only the holder of a queue's lock changes them.
CREATE TABLE turns (
    queue text COLLATE "C",
    tenant text COLLATE "C",
    minus_priority int NOT NULL,
    since bigint NOT NULL,
    turn bigint NOT NULL,
    until bigint,
    PRIMARY KEY (queue, tenant)
);
CREATE INDEX turns_open ON turns (queue, minus_priority, since, turn) WHERE until IS NULL;
CREATE INDEX turns_waiting ON turns (queue, until) WHERE until IS NOT NULL;
CREATE TABLE buckets (
    queue text COLLATE "C",
    tenant text COLLATE "C",
    tokens numeric NOT NULL,
    at bigint NOT NULL,
    until bigint NOT NULL,
    PRIMARY KEY (queue, tenant)
);
CREATE INDEX buckets_by_age ON buckets (until);

-- All others note here whose turn may have changed, and the next claim looks.
CREATE TABLE stale_turns (
    queue text COLLATE "C",
    number bigint DEFAULT nextval('numbers'),
    tenant text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, number)
);

-- See ../relayed.py.
CREATE TABLE receipts (sender text COLLATE "C" PRIMARY KEY, number bigint NOT NULL, until bigint);
CREATE INDEX receipts_by_age ON receipts (until) WHERE until IS NOT NULL;

CREATE TABLE nodes (
    name text COLLATE "C" PRIMARY KEY,
    boot text COLLATE "C" NOT NULL,
    until bigint NOT NULL,
    role text NOT NULL,
    status text NOT NULL
);

-- Replies, and control messages for nodes.
CREATE TABLE boxes (
    box text COLLATE "C",
    number bigint DEFAULT nextval('numbers'),
    until bigint NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (box, number)
);
CREATE INDEX boxes_by_age ON boxes (until);

CREATE TABLE spots (
    id text COLLATE "C" PRIMARY KEY,
    type text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    epoch bigint NOT NULL,
    write bigint NOT NULL DEFAULT 0,
    offer text NOT NULL DEFAULT '',
    note text NOT NULL DEFAULT '',
    cursor bigint NOT NULL DEFAULT 0,  -- the last letter that the checkpoint has seen
    state bytea NOT NULL,
    wake_at bigint  -- if its owner is `cluster.ASLEEP`; 0 once it has a letter
) WITH (fillfactor = 70);  -- so that a checkpoint stays in its page, and changes no index
CREATE INDEX spots_by_owner ON spots (owner, type);
CREATE INDEX spots_by_alarm ON spots (type, wake_at) WHERE wake_at IS NOT NULL;

-- The highest epoch of a spot that was deleted.
CREATE TABLE last_epoch (epoch bigint PRIMARY KEY);
INSERT INTO last_epoch VALUES (0);

CREATE TABLE letters (spot text COLLATE "C", number bigint, body bytea NOT NULL, PRIMARY KEY (spot, number));

-- The spots that a boot should look at.
CREATE TABLE news (boot text COLLATE "C", spot text COLLATE "C", PRIMARY KEY (boot, spot));

-- Every node reads these counts every second, so they are kept rather than counted.
CREATE TABLE holdings (owner text COLLATE "C", type text COLLATE "C", spots bigint NOT NULL, PRIMARY KEY (owner, type));

-- See ../feeds.py. Whoever changes a feed's values has locked its row.
CREATE TABLE feeds (spot text COLLATE "C" PRIMARY KEY, made bigint NOT NULL, last bigint NOT NULL, until bigint NOT NULL);
CREATE INDEX feeds_by_age ON feeds (until);
CREATE TABLE feed_values (
    spot text COLLATE "C" REFERENCES feeds ON DELETE CASCADE,
    number bigint,
    at bigint NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (spot, number)
);

-- Small named records, such as TTL cursors and swept files, in spaces that one holder may write.
CREATE TABLE spaces (space text COLLATE "C" PRIMARY KEY, holder text NOT NULL, until bigint NOT NULL, version bigint NOT NULL);
CREATE TABLE records (
    space text COLLATE "C",
    name_digest bytea,
    name bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (space, name_digest)
);
