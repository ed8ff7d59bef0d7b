#!lua
-- Arguments: a spot's id, a letter, and how many it may have.
--use prelude
--use news
local owner, letters = call('HGET', root .. 'spot:' .. ARGV[4], 'owner'), root .. 'letters:' .. ARGV[4]
if not owner then return {woken, false} end
if call('LLEN', letters) >= tonumber(ARGV[6]) then return {woken, 0} end
call('RPUSH', letters, ARGV[5])
tell(owner, ARGV[4])
send_news()
return {woken, 1}
