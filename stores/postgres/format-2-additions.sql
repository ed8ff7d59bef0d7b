-- Added to a store of format 2 when it is found to lack them.

-- What has lately started under a rate: see ../limits.py. By `until` none of it counts any more.
-- Only the holder of a queue's lock changes it.
CREATE TABLE starts (
    queue text COLLATE "C",
    tenant text COLLATE "C",
    recent json NOT NULL,
    until bigint NOT NULL,
    PRIMARY KEY (queue, tenant)
);
CREATE INDEX starts_by_age ON starts (until);

-- It takes the place of `buckets`. The tokens that a bucket lacks count as started at its last use.
INSERT INTO starts SELECT queue, tenant, json_build_array(json_build_array(at, tasks - floor(tokens)::bigint)), until
FROM (SELECT buckets.*, (settings -> CASE WHEN tenant = chr(9) THEN 'rate' ELSE 'tenant_rate' END ->> 'tasks')::bigint AS tasks
      FROM buckets JOIN queues USING (queue)) AS old
WHERE tasks > tokens;
DELETE FROM buckets;

-- Leases that a purge has revoked. Each counts for a running limit until its holder lets go of it.
CREATE TABLE revoked (
    queue text COLLATE "C",
    key text COLLATE "C",
    fence bigint,
    tenant text COLLATE "C" NOT NULL,
    until bigint NOT NULL,
    PRIMARY KEY (queue, key, fence)
);
CREATE INDEX revoked_by_age ON revoked (until);
