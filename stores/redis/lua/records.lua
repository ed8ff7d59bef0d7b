#!lua flags=allow-oom
-- `records:<space>` is a hash of the records, `space:<space>` a hash of holder, until and version,
-- and `spaces` the set of all. Arguments: the action, the space, then the action's own.
--use prelude
local space, actions = ARGV[5], {}
local records, head = root .. 'records:' .. space, root .. 'space:' .. space
local holder, ends, version = unpack(call('HMGET', head, 'holder', 'until', 'version'))

function actions.hold()
  version = tonumber(version) or now
  if not holder or tonumber(ends) <= now or holder == ARGV[6] or holder == ARGV[8] then
    holder = ARGV[6]
    call('HSET', head, 'holder', holder, 'until', digits(now + ARGV[7]), 'version', digits(version))
    call('SADD', root .. 'spaces', space)
  end
  return {holder, version}
end

function actions.release()
  if holder ~= ARGV[6] then return 0 end
  if call('EXISTS', records) == 1 then return call('HSET', head, 'holder', '', 'until', 0) end
  call('DEL', head)
  return call('SREM', root .. 'spaces', space)
end

function actions.write()
  if not holder or (ARGV[6] ~= '' and holder ~= ARGV[6]) then return false end
  for i = 7, #ARGV, 2 do
    if ARGV[i + 1] == '' then call('HDEL', records, ARGV[i]) else call('HSET', records, ARGV[i], ARGV[i + 1]) end
  end
  call('HSET', head, 'version', digits(version + 1))
  return version + 1
end

function actions.read()
  return call('HSCAN', records, ARGV[6], 'COUNT', 5000)
end

function actions.spaces()
  return call('SMEMBERS', root .. 'spaces')
end

return {woken, actions[ARGV[4]]()}
