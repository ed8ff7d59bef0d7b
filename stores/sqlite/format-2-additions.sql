-- Added to a store of format 2 when it is found to lack them.

-- What has lately started under a rate: see ../limits.py. By `until` none of it counts any more.
CREATE TABLE starts (
    queue TEXT, tenant TEXT, recent TEXT NOT NULL, until INTEGER NOT NULL, PRIMARY KEY (queue, tenant)
) WITHOUT ROWID;
CREATE INDEX starts_by_age ON starts (until);

-- It takes the place of `buckets`. The tokens that a bucket lacks count as started at its last use.
INSERT INTO starts SELECT queue, tenant, json_array(json_array(at, tasks - CAST(tokens AS INTEGER))), until
FROM (SELECT buckets.*, json_extract(settings, iif(tenant = char(9), '$.rate.tasks', '$.tenant_rate.tasks')) AS tasks
      FROM buckets JOIN queues USING (queue))
WHERE tasks > tokens;
DELETE FROM buckets;

-- Leases that a purge has revoked. Each counts for a running limit until its holder lets go of it.
CREATE TABLE revoked (
    queue TEXT, key TEXT, fence INTEGER, tenant TEXT NOT NULL, until INTEGER NOT NULL,
    PRIMARY KEY (queue, key, fence)
) WITHOUT ROWID;

CREATE INDEX boxes_by_age ON boxes (until);
