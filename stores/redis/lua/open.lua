--use prelude
local meta = root .. 'meta'
if ARGV[7] == '1' and call('HEXISTS', meta, 'format') == 0 then
  call('HSET', meta, 'format', ARGV[4], 'shards', ARGV[5], 'lanes', ARGV[6])
end
return {woken, call('HMGET', meta, 'format', 'shards', 'lanes')}
