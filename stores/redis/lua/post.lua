#!lua
-- Arguments: how many letters a spot may have, and the fields of each `Posting`.
--use prelude
--use news
local STORED, NO_SPOT, FULL, PARKED = 0, 1, 2, 3

local function post(id, letter, if_parked)
  local owner, letters = call('HGET', root .. 'spot-record:' .. id, 'owner'), root .. 'letters:' .. id
  if not owner then return NO_SPOT end
  if if_parked == '0' and string.sub(owner, 1, 1) == '!' then return PARKED end
  if call('LLEN', letters) >= tonumber(ARGV[4]) then return FULL end
  call('RPUSH', letters, letter)
  tell(owner, id)
  return STORED
end

local results = {}
for i = 5, #ARGV, 3 do results[#results + 1] = post(ARGV[i], ARGV[i + 1], ARGV[i + 2]) end
send_news()
return {woken, results}
