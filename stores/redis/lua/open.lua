#!lua flags=allow-oom
-- Makes or upgrades a lane. Arguments: an id, should the lane have none; then for the first lane
-- the format, shards, lanes, whether to make a store, and how long format-1 processes may go on;
-- and for another lane, the first one's `shared_until`.
--use prelude
local meta = root .. 'meta'
if ARGV[3] == '0' then
  local format, shards, lanes = unpack(call('HMGET', meta, 'format', 'shards', 'lanes'))
  if not format and ARGV[8] == '1' then
    call('HSET', meta, 'format', ARGV[5], 'shards', ARGV[6], 'lanes', ARGV[7])
  elseif shards ~= ARGV[6] or lanes ~= ARGV[7] or (format ~= '1' and format ~= ARGV[5]) then
    return {woken, {false, false, false, format, shards, lanes}}
  elseif format == '1' then
    call('HSET', meta, 'format', ARGV[5], 'shared_until', digits(now + ARGV[9]))
  end
elseif ARGV[5] ~= '' then
  call('HSETNX', meta, 'shared_until', ARGV[5])
end
call('SET', meta .. ':id', ARGV[4], 'NX')
local may_wake = redis.acl_check_cmd('PUBLISH', string.match(ARGV[2], '^(.*)\t'), '')
return {woken, {call('GET', meta .. ':id'), may_wake, unpack(call('HMGET', meta, 'shared_until', 'format', 'shards', 'lanes'))}}
