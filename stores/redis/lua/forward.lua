#!lua
-- Arguments: a spot's id, how many letters it may have, a sender, and then numbers and letters.
--use prelude
--use news
local STORED, NO_SPOT, FULL = 0, 1, 2
local id, receipt_key = ARGV[4], root .. 'receipt:' .. ARGV[6]
local receipt, owner = tonumber(call('GET', receipt_key)) or 0, call('HGET', root .. 'spot:' .. id, 'owner')
if not owner then return {woken, {receipt, NO_SPOT}} end
local free, fresh, posted = ARGV[5] - call('LLEN', root .. 'letters:' .. id), {}, STORED
for i = 7, #ARGV, 2 do
  if tonumber(ARGV[i]) > receipt then
    if #fresh >= free then posted = FULL break end
    fresh[#fresh + 1], receipt = ARGV[i + 1], tonumber(ARGV[i])
  end
end
if #fresh > 0 then
  call_all('RPUSH', root .. 'letters:' .. id, fresh)
  call('SET', receipt_key, receipt)
  tell(owner, id)
  send_news()
end
return {woken, {receipt, posted}}
