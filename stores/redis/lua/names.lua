#!lua flags=allow-oom
-- `task-names` is a hash from a name to since when it has its value, a tab and that value.
-- `task-names-due` has the names, sorted by when they are due. Arguments: the action, then its own.
--use prelude
local names, due, actions = root .. 'task-names', root .. 'task-names-due', {}

function actions.get(name)
  local since, value = string.match(call('HGET', names, name) or '', '^(%d+)\t(.*)$')
  return since and {value, tonumber(since), now} or false
end

function actions.swap(name, old, new, due_in)
  local found = actions.get(name)
  if (found and found[1] or '') ~= old then return found end
  if new == '' then
    call('HDEL', names, name)
    call('ZREM', due, name)
  else
    if new ~= old then call('HSET', names, name, digits(now) .. '\t' .. new) end
    call('ZADD', due, digits(now + due_in), name)
  end
  return actions.get(name)
end

local function with_values(listed, stride)
  local rows = {}
  for i = 1, #listed, stride do rows[#rows + 1] = {listed[i], (actions.get(listed[i]) or {''})[1]} end
  return rows
end

function actions.due(limit)
  return with_values(call('ZRANGEBYSCORE', due, '-inf', digits(now), 'LIMIT', 0, limit), 1)
end

function actions.page(cursor)
  local scan = call('ZSCAN', due, cursor, 'COUNT', 500)
  return {scan[1], with_values(scan[2], 2)}
end

return {woken, actions[ARGV[4]](unpack(ARGV, 5))}
