#!lua flags=allow-oom
-- Arguments: a sender, the number of its last call, and for how long its receipt is still kept.
--use prelude
local receipt = root .. 'receipt:' .. ARGV[4]
if (tonumber(call('GET', receipt)) or 0) <= tonumber(ARGV[5]) then call('PEXPIRE', receipt, ARGV[6] / 1000) end
return {woken, 0}
