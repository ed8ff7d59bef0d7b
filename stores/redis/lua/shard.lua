-- A shard has a hash `timers` from id to record, and a sorted set `due` of the ids.
-- An id is queue, tenant, key and name, joined by tabs. A record is this header (due, set at, first
-- set at, position of its last entry, priority), then period, cron and payload, joined by tabs.
local RECORD, RECORD_SIZE = '>ddddh', 34
