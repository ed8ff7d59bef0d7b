#!lua
-- Arguments: a JSON array of `Forwarding`s, how many letters a spot may have, and until when they
-- are valid. Returns a `Forwarded` for each, or false if they are stale.
--use prelude
--use news
local STORED, NO_SPOT, FULL = 0, 1, 2
if now > tonumber(ARGV[6]) then return {woken, false} end

local function forward(id, sender, letters)
  local receipt_key = root .. 'receipt:' .. sender
  local receipt, owner = tonumber(call('GET', receipt_key)) or 0, call('HGET', root .. 'spot-record:' .. id, 'owner')
  if not owner then return {receipt, NO_SPOT} end
  local free, fresh, posted = ARGV[5] - call('LLEN', root .. 'letters:' .. id), {}, STORED
  for _, letter in ipairs(letters) do
    if letter[1] > receipt then
      if #fresh >= free then posted = FULL break end
      fresh[#fresh + 1], receipt = letter[2], letter[1]
    end
  end
  if #fresh > 0 then
    call_all('RPUSH', root .. 'letters:' .. id, fresh)
    call('SET', receipt_key, digits(receipt))
    persist(receipt_key)
    tell(owner, id)
  end
  return {receipt, posted}
end

local results = {}
for i, part in ipairs(cjson.decode(ARGV[4])) do results[i] = forward(unpack(part)) end
send_news()
return {woken, results}
