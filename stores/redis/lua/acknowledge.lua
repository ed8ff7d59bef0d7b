#!lua flags=allow-oom
-- Arguments: the queue, and those of `acknowledge`. Also returns the leases for a Cluster's home lane.
--use prelude
--use keys
local queue = queue_of(ARGV[4])
--use acknowledging
acknowledge(5)
save()
return {woken, {left, lease_changes}}
