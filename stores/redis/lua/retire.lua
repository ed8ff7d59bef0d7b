#!lua flags=allow-oom
-- Arguments: for how many ms receipts are still kept; then senders, each with its last number.
--use prelude
for i = 5, #ARGV, 2 do
  local receipt = root .. 'receipt:' .. ARGV[i]
  if (tonumber(call('GET', receipt)) or 0) <= tonumber(ARGV[i + 1]) then call('PEXPIRE', receipt, ARGV[4]) end
end
return {woken, 0}
