#!lua flags=allow-oom
-- Arguments: an id, should the lane have none; the format, shards and lanes; and whether to make a
-- store. Returns the id, whether wake-ups are allowed, and from the first lane whether the store
-- needs an upgrade, and its format, shards and lanes.
-- Formats 1 and 2 look for those three in `meta`, and so refuse a store that has them there too.
--use prelude
local old_meta, recorded = root .. 'meta', {}
if ARGV[3] == '0' then
  if call('EXISTS', META, old_meta) == 0 and ARGV[8] == '1' then
    for _, key in ipairs({META, old_meta}) do call('HSET', key, 'format', ARGV[5], 'shards', ARGV[6], 'lanes', ARGV[7]) end
  end
  recorded = call('HMGET', call('HEXISTS', META, 'format') == 1 and META or old_meta, 'format', 'shards', 'lanes', 'upgrading')
  if not recorded[1] then return {woken, {false, false, false, false, false, false}} end
end
call('SET', old_meta .. ':id', ARGV[4], 'NX')
local may_wake = redis.acl_check_cmd('PUBLISH', string.match(ARGV[2], '^(.*)\t'), '')
local is_old = recorded[1] and (recorded[1] ~= ARGV[5] or recorded[4]) and true or false
return {woken, {call('GET', old_meta .. ':id'), may_wake, is_old, unpack(recorded, 1, math.min(#recorded, 3))}}
