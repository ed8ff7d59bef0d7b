#!lua
-- Arguments: how long ids are remembered, and then queues, each with its tasks. A task is its key,
-- its priority, its id if that may repeat, and its id and content. Each of these ends in a zero byte.
--use prelude
--use keys
--use new_keys
local span = tonumber(ARGV[4])
local beginnings = setmetatable({}, {__index = function(lines, priority)
  lines[priority] = times_of(priority, now, now) .. '\t'
  return lines[priority]
end})

local function publish(queue, tasks)
  local names, priorities, ids, rests, n, at = {}, {}, {}, {}, 0, 1
  while at <= #tasks do
    n = n + 1
    names[n], priorities[n], ids[n], rests[n], at = unpack_struct('ssss', tasks, at)
  end
  look_at_keys(queue, names)
  for i = 1, n do
    local name, priority = names[i], priorities[i]
    if ids[i] == '' or not is_repeat(queue, name, queue.loaded[name], ids[i], span) then
      add_task(queue, name, priority == '0' and 0 or tonumber(priority), beginnings[priority] .. rests[i])
    end
  end
  save_new_keys(queue)
end

for i = 5, #ARGV, 2 do publish(queue_of(ARGV[i]), ARGV[i + 1]) end
save()
return {woken, 0}
