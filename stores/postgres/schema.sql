-- What PostgreSQL adds to ../sql/schema.sql. opening.py makes `tickwright_store` and `numbers`.

CREATE TABLE waiting_timers (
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
    content bytea NOT NULL,
    PRIMARY KEY (queue, key, name)
);
CREATE INDEX waiting_timers_by_due ON waiting_timers (due, queue, key, name);

-- Of all three, so that the planner can't mistake the primary key for as good.
CREATE INDEX queued_tasks_by_id ON queued_tasks (hashtextextended(queue || chr(9) || key || chr(9) || id, 0));
CREATE INDEX queue_history_to_add_up ON queue_history (minute) WHERE writer != 0;

-- An index takes rows of up to 2,704 bytes. These two refuse a long name as it comes in, with room
-- to spare for every index that it will be in later. No query uses them.
CREATE INDEX waiting_timers_fit ON waiting_timers (queue, key, name, repeat(' ', 100))
    WHERE octet_length(queue) + octet_length(key) + octet_length(name) > 2000;
CREATE INDEX task_keys_fit ON task_keys (queue, key, repeat(' ', 80)) WHERE octet_length(queue) + octet_length(key) > 2000;

-- So that a checkpoint stays in its page, and changes no index.
ALTER TABLE spot_records SET (fillfactor = 70);

-- Logical replication must know which row is deleted.
ALTER TABLE ended_tasks REPLICA IDENTITY FULL;
ALTER TABLE stale_tenants ADD PRIMARY KEY USING INDEX stale_tenants_in_order;
ALTER TABLE node_mail ADD PRIMARY KEY USING INDEX node_mail_in_order;
