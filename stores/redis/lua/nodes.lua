#!lua flags=allow-oom
-- `node-leases` is a sorted set of the nodes' names by when each ends, and `nodes` a hash from name to
-- boot, role and status, joined by tabs. `box:<name>` is a list that expires.
--use prelude
local leases, nodes, actions = root .. 'node-leases', root .. 'nodes', {}

function actions.now()
  return now
end

local function holder(name)
  return string.match(call('HGET', nodes, name) or '', '^([^\t]*)\t')
end

function actions.beat(name, boot, joins, lease, role, status)
  local expired = call('ZRANGEBYSCORE', leases, '-inf', now)
  call_all('HDEL', nodes, expired)
  call_all('ZREM', leases, expired)
  local current = holder(name)
  if current ~= boot and (joins == '' or (current and joins ~= '+' .. current)) then
    return {0, tonumber(call('ZSCORE', leases, name)) or 0, now}
  end
  if current and current ~= boot then wake('o', 0) end  -- that boot has ended
  call('ZADD', leases, now + lease, name)
  call('HSET', nodes, name, boot .. '\t' .. role .. '\t' .. status)
  return {1, now + lease, now}
end

function actions.leave(name, boot)
  if holder(name) == boot then
    call('HDEL', nodes, name)
    call('ZREM', leases, name)
  end
  wake('o', 0)
  return 0
end

function actions.alive(with_status)
  local live, rows = call('ZRANGEBYSCORE', leases, now + 1, '+inf', 'WITHSCORES'), {}
  for i = 1, #live, 2 do
    local boot, role, status = string.match(call('HGET', nodes, live[i]) or '', '^([^\t]*)\t([^\t]*)\t(.*)$')
    if boot then
      rows[#rows + 1] = {live[i], boot, live[i + 1] - now, role, with_status == '1' and status or ''}
    end
  end
  return rows
end

function actions.send(box, keep, ...)
  call('RPUSH', root .. 'box:' .. box, ...)
  expire_at(root .. 'box:' .. box, now + keep)
  wake('b' .. box, 0)
  return 0
end

function actions.receive(box)
  local key = root .. 'box:' .. box
  local bodies, more = read_list(key, 0, call('LLEN', key))
  if more then call('LTRIM', key, #bodies, -1) elseif bodies[1] then call('DEL', key) persist(key) end
  return {bodies, more}
end

return {woken, actions[ARGV[4]](unpack(ARGV, 5))}
