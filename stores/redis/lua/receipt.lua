#!lua flags=no-writes
-- Arguments: a sender. Returns the number of its last call that has taken effect.
--use prelude
return {woken, tonumber(call('GET', root .. 'receipt:' .. ARGV[4])) or 0}
