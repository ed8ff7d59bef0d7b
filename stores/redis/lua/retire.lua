#!lua flags=allow-oom
-- Arguments: for how long receipts are still kept; then senders, each with its last number.
--use prelude
for i = 5, #ARGV, 2 do
  local receipt = root .. 'receipt:' .. ARGV[i]
  local number = tonumber(call('GET', receipt))
  if number and number <= tonumber(ARGV[i + 1]) then expire_at(receipt, now + ARGV[4]) end
end
return {woken, 0}
