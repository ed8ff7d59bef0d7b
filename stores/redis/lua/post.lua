#!lua
-- Arguments: how many letters a spot may have, and the fields of each `Posting`.
--use prelude
--use news
local STORED, NO_SPOT, FULL, PARKED, OTHER_TENANT, ANY_TENANT = 0, 1, 2, 3, 4, '\t'

local function post(id, letter, if_parked, tenant)
  local owner, its_tenant = unpack(call('HMGET', root .. 'spot-record:' .. id, 'owner', 'tenant'))
  local letters = root .. 'letters:' .. id
  if not owner then return NO_SPOT end
  if tenant ~= ANY_TENANT and tenant ~= (its_tenant or '') then return OTHER_TENANT end
  if if_parked == '0' and string.sub(owner, 1, 1) == '!' then return PARKED end
  if call('LLEN', letters) >= tonumber(ARGV[4]) then return FULL end
  call('RPUSH', letters, letter)
  tell(owner, id)
  return STORED
end

local results = {}
for i = 5, #ARGV, 4 do results[#results + 1] = post(unpack(ARGV, i, i + 3)) end
send_news()
return {woken, results}
