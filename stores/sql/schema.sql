-- The tables that both SQL stores have, in format 3. Each adds its own schema.sql.
-- Times are microseconds since 1970. `key` is the tenant and the key, joined by a tab. Names sort by
-- their bytes. Content is bytea, as damaged bytes must be kept: in PostgreSQL, read it with
-- convert_from(content, 'UTF8').

-- One row for each key that has tasks, or that a dead letter holds. It is leased (fence), waiting
-- (until), or ready. Whoever changes a key's tasks has locked this row. See rules/backlog.py.
CREATE TABLE task_keys (
    since bigint NOT NULL,
    turn bigint NOT NULL,  -- orders those with the same `since`
    until bigint,
    fence bigint,
    claimed_at bigint,
    floor bigint NOT NULL DEFAULT 0,  -- no task has a lower position, so no search passes dead rows
    size int NOT NULL,
    minus_priority int NOT NULL,
    held int NOT NULL DEFAULT 0,
    attempt int NOT NULL DEFAULT 0,
    singly int NOT NULL DEFAULT 0,
    blocked int NOT NULL DEFAULT 0,
    crashed bool NOT NULL DEFAULT false,
    alone bool NOT NULL DEFAULT false,
    abandoned bool NOT NULL DEFAULT false,
    cancelled bool NOT NULL DEFAULT false,
    has_priorities bool NOT NULL DEFAULT false,  -- one of its tasks may have another than 0
    queue text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    tenant text COLLATE "C",  -- only while it is sorted: see fairness.py
    node text,
    -- Most keys have one small task, which is done at the first attempt. So a new key's first task
    -- lies here, and moves to `queued_tasks` when anything else happens to it.
    first_position bigint,
    first_set_at bigint,
    first_due_at bigint,
    first_priority int,
    first_id text COLLATE "C",
    first_content bytea,
    PRIMARY KEY (queue, key)
);
CREATE INDEX task_keys_ready ON task_keys (queue, minus_priority, since, turn) WHERE until IS NULL AND tenant IS NULL;
CREATE INDEX task_keys_sorted ON task_keys (queue, tenant, minus_priority, since, turn) WHERE until IS NULL AND tenant IS NOT NULL;
CREATE INDEX task_keys_leased ON task_keys (queue, until) WHERE fence IS NOT NULL;
CREATE INDEX task_keys_running ON task_keys (queue, tenant, until) WHERE held > 0 AND tenant IS NOT NULL;
CREATE INDEX task_keys_delayed ON task_keys (queue, until) WHERE fence IS NULL AND until IS NOT NULL;
CREATE INDEX task_keys_cancelled ON task_keys (queue) WHERE cancelled;

-- This and the next have the fields of contract/tasks.py. Each store adds an index by id.
CREATE TABLE queued_tasks (
    position bigint NOT NULL,
    set_at bigint NOT NULL,
    due_at bigint NOT NULL,
    priority int NOT NULL,
    queue text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    repeats text COLLATE "C",  -- the name of the repeating timer that it came from
    notes text,
    content bytea NOT NULL,
    PRIMARY KEY (queue, key, position)
);
CREATE INDEX queued_tasks_by_timer ON queued_tasks (queue, key, repeats, position) WHERE repeats IS NOT NULL;

-- Dead letters, and for the queue's `keep_done` those that are done or cancelled.
CREATE TABLE ended_tasks (
    number bigint,  -- orders the dead
    ended_at bigint NOT NULL,
    kept_until bigint,
    set_at bigint NOT NULL,
    due_at bigint NOT NULL,
    priority int NOT NULL,
    attempts int NOT NULL,
    queue text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    state text NOT NULL,
    notes text,
    content bytea NOT NULL
);
CREATE UNIQUE INDEX ended_tasks_by_id ON ended_tasks (queue, key, hashtextextended(id, 0));
CREATE INDEX ended_tasks_kept ON ended_tasks (kept_until) WHERE kept_until IS NOT NULL;
CREATE INDEX ended_tasks_dead ON ended_tasks (queue, number) WHERE state = 'dead';
CREATE INDEX ended_tasks_dead_by_key ON ended_tasks (queue, key, number) WHERE state = 'dead';

-- The digests of the ids that publishers have given.
CREATE TABLE seen_ids (digest bytea PRIMARY KEY, until bigint NOT NULL);
CREATE INDEX seen_ids_by_age ON seen_ids (until);

-- In PostgreSQL each connection counts in a row of its own, so that none waits for another. Later
-- they are added up in the row of writer 0.
CREATE TABLE queue_history (
    queue text COLLATE "C",
    minute bigint,
    writer int DEFAULT pg_backend_pid(),
    published bigint NOT NULL DEFAULT 0,
    done bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0,
    dead bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, minute, writer)
);
CREATE INDEX queue_history_by_age ON queue_history (minute) WHERE writer = 0;

-- Only the queues that have a setting or a paused tenant. With `sorts`, new keys get their tenant.
CREATE TABLE queue_settings (queue text COLLATE "C" PRIMARY KEY, settings text NOT NULL, sorts bool NOT NULL);
CREATE TABLE paused_tenants (queue text COLLATE "C", tenant text COLLATE "C", PRIMARY KEY (queue, tenant));

-- These two are described in rules/fairness.py. Only the holder of a queue's lock changes them.
CREATE TABLE tenant_turns (
    queue text COLLATE "C",
    tenant text COLLATE "C",
    minus_priority int NOT NULL,
    since bigint NOT NULL,
    turn bigint NOT NULL,
    until bigint,
    PRIMARY KEY (queue, tenant)
);
CREATE INDEX tenant_turns_open ON tenant_turns (queue, minus_priority, since, turn) WHERE until IS NULL;
CREATE INDEX tenant_turns_waiting ON tenant_turns (queue, until) WHERE until IS NOT NULL;
CREATE TABLE rate_starts (
    queue text COLLATE "C",
    tenant text COLLATE "C",
    recent text NOT NULL,
    until bigint NOT NULL,  -- by when none of it counts any more
    PRIMARY KEY (queue, tenant)
);
CREATE INDEX rate_starts_by_age ON rate_starts (until);

-- All others note here whose turn may have changed, and the next claim looks.
CREATE TABLE stale_tenants (number bigint DEFAULT nextval('numbers'), queue text COLLATE "C" NOT NULL, tenant text COLLATE "C" NOT NULL);
CREATE UNIQUE INDEX stale_tenants_in_order ON stale_tenants (queue, number);

-- Leases that a purge has revoked. Each counts for a running limit until its holder lets go of it.
CREATE TABLE revoked_leases (
    queue text COLLATE "C",
    key text COLLATE "C",
    fence bigint,
    tenant text COLLATE "C" NOT NULL,
    until bigint NOT NULL,
    PRIMARY KEY (queue, key, fence)
);
CREATE INDEX revoked_leases_by_age ON revoked_leases (until);

-- See rules/deliveries.py.
CREATE TABLE sender_receipts (sender text COLLATE "C" PRIMARY KEY, number bigint NOT NULL, until bigint);
CREATE INDEX sender_receipts_by_age ON sender_receipts (until) WHERE until IS NOT NULL;

CREATE TABLE node_leases (
    name text COLLATE "C" PRIMARY KEY,
    boot text COLLATE "C" NOT NULL,
    until bigint NOT NULL,
    role text NOT NULL,
    status text NOT NULL
);

-- Replies, and control messages for nodes.
CREATE TABLE node_mail (number bigint DEFAULT nextval('numbers'), box text COLLATE "C" NOT NULL, until bigint NOT NULL, body bytea NOT NULL);
CREATE UNIQUE INDEX node_mail_in_order ON node_mail (box, number);
CREATE INDEX node_mail_by_age ON node_mail (until);

CREATE TABLE spot_records (
    id text COLLATE "C" PRIMARY KEY,
    type text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    epoch bigint NOT NULL,
    write bigint NOT NULL DEFAULT 0,
    offer text NOT NULL DEFAULT '',
    note text NOT NULL DEFAULT '',
    cursor bigint NOT NULL DEFAULT 0,  -- the last letter that the checkpoint has seen
    wake_at bigint,  -- if its owner is `ASLEEP`; 0 once it has a letter
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    state bytea NOT NULL
);
CREATE INDEX spot_records_by_tenant ON spot_records (tenant, id) WHERE tenant > '';
CREATE INDEX spot_records_by_owner ON spot_records (owner, type);
CREATE INDEX spot_records_by_alarm ON spot_records (type, wake_at) WHERE wake_at IS NOT NULL;

-- The highest epoch of a spot that was deleted.
CREATE TABLE IF NOT EXISTS last_epoch (epoch bigint PRIMARY KEY);

CREATE TABLE spot_mail (spot text COLLATE "C", number bigint, body bytea NOT NULL, PRIMARY KEY (spot, number));

-- See contract/spot_data.py. A log `has_litter` while items below its `first` are still to be deleted.
CREATE TABLE spot_logs (spot text COLLATE "C", log text COLLATE "C", first bigint NOT NULL, has_litter bool NOT NULL DEFAULT false, PRIMARY KEY (spot, log));
CREATE INDEX spot_logs_with_litter ON spot_logs (spot) WHERE has_litter;
CREATE TABLE log_items (spot text COLLATE "C", log text COLLATE "C", number bigint, body bytea NOT NULL, PRIMARY KEY (spot, log, number));
CREATE TABLE spot_answers (spot text COLLATE "C", digest text COLLATE "C", until bigint NOT NULL, body bytea NOT NULL, PRIMARY KEY (spot, digest));
CREATE INDEX spot_answers_by_age ON spot_answers (until);

-- The spots that a boot should look at.
CREATE TABLE spot_news (boot text COLLATE "C", spot text COLLATE "C", PRIMARY KEY (boot, spot));

-- Every node reads these counts every second, so they are kept rather than counted.
CREATE TABLE spot_counts (owner text COLLATE "C", type text COLLATE "C", spots bigint NOT NULL, PRIMARY KEY (owner, type));

-- See contract/feeds.py. Whoever changes a feed's items has locked its row.
CREATE TABLE spot_feeds (spot text COLLATE "C" PRIMARY KEY, made bigint NOT NULL, last bigint NOT NULL, until bigint NOT NULL);
CREATE INDEX spot_feeds_by_age ON spot_feeds (until);
CREATE TABLE feed_items (spot text COLLATE "C", number bigint, at bigint NOT NULL, body bytea NOT NULL, PRIMARY KEY (spot, number));

-- Small named records, such as TTL cursors and swept files, in spaces that one holder may write.
CREATE TABLE record_spaces (space text COLLATE "C" PRIMARY KEY, holder text NOT NULL, until bigint NOT NULL, version bigint NOT NULL);
CREATE TABLE named_records (
    space text COLLATE "C",
    name_digest bytea,
    name bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (space, name_digest)
);

-- See enqueueing.py.
CREATE TABLE task_names (digest bytea PRIMARY KEY, since bigint NOT NULL, due bigint NOT NULL, name bytea NOT NULL, value bytea NOT NULL);
CREATE INDEX task_names_by_age ON task_names (due);

-- See contract/journals.py. The key comes first, so that a purge finds a tenant's in all queues.
CREATE TABLE journal_entries (
    number bigint DEFAULT nextval('numbers'),
    at bigint NOT NULL,
    queue text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    content bytea NOT NULL
);
CREATE UNIQUE INDEX journal_entries_in_order ON journal_entries (key, queue, id, number);
CREATE TABLE journal_ends (key text COLLATE "C", queue text COLLATE "C", id text COLLATE "C", until bigint NOT NULL, PRIMARY KEY (key, queue, id));
CREATE INDEX journal_ends_by_age ON journal_ends (until);
CREATE TABLE task_outcomes (
    number bigint DEFAULT nextval('numbers'),
    until bigint NOT NULL,  -- nobody else takes it before then
    queue text NOT NULL,
    key text NOT NULL,
    id text NOT NULL,
    state text NOT NULL,
    notes text,
    content bytea NOT NULL
);
CREATE UNIQUE INDEX task_outcomes_by_number ON task_outcomes (number);
CREATE INDEX task_outcomes_free ON task_outcomes (until, number);
