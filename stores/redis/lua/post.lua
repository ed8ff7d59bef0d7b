#!lua
-- Arguments: a spot's id, a letter, how many it may have, and whether a parked spot gets it.
--use prelude
--use news
local STORED, NO_SPOT, FULL, PARKED = 0, 1, 2, 3
local owner, letters = call('HGET', root .. 'spot:' .. ARGV[4], 'owner'), root .. 'letters:' .. ARGV[4]
if not owner then return {woken, NO_SPOT} end
if ARGV[7] == '0' and string.sub(owner, 1, 1) == '!' then return {woken, PARKED} end
if call('LLEN', letters) >= tonumber(ARGV[6]) then return {woken, FULL} end
call('RPUSH', letters, ARGV[5])
tell(owner, ARGV[4])
send_news()
return {woken, STORED}
