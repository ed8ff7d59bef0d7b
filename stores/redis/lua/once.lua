-- Follows another script, which has become the function `script`: see scripts.py and ../../relayed.py.
-- The last three arguments are the sender, and the numbers of the first and the last of its calls.
-- Returns the receipt as it is afterwards.
local last, first = table.remove(ARGV), tonumber(table.remove(ARGV))
local receipt = KEYS[1] .. 'receipt:' .. table.remove(ARGV)
local number = tonumber(redis.call('GET', receipt)) or 0
if number >= first then return {{}, number} end
local reply = script()
if reply.err then return reply end
if reply[2] == false then return {{}, number} end  -- it was too big, and has changed nothing
redis.call('SET', receipt, last)
return {reply[1], tonumber(last)}
