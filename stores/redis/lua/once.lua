-- Follows another script, which has become the function `script`: see scripts.py and ../../relayed.py.
-- The last four arguments are the sender, the numbers of the first and the last of its calls, and
-- until when they are valid. Returns the receipt as it is afterwards, or false if they are stale.
local time = redis.call('TIME')
if (tonumber(ARGV[1]) or time[1] * 1000000 + time[2]) > tonumber(table.remove(ARGV)) then return {{}, false} end
local last, first = table.remove(ARGV), tonumber(table.remove(ARGV))
local receipt = KEYS[1] .. 'receipt:' .. table.remove(ARGV)
local number = tonumber(redis.call('GET', receipt)) or 0
if number >= first then return {{}, number} end
local reply = script()
if reply.err then return reply end
if reply[2] == false then return {{}, number} end  -- it was too big, and has changed nothing
redis.call('SET', receipt, last)
redis.call('ZREM', KEYS[1] .. 'meta:expiring', receipt)
return {reply[1], tonumber(last)}
