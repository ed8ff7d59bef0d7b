#!lua
-- Arguments: how long ids are remembered, and `TaskRecord`s as JSON. Returns which were added.
--use prelude
--use keys
local span, added = tonumber(ARGV[4]), {}
for i, task in ipairs(cjson.decode(ARGV[5])) do
  local queue = queue_of(task.queue)
  local key = load(queue, {task.key})[1]
  added[i] = is_repeat(queue, task.key, key, task.id, span) and 0 or 1
  if added[i] == 1 and task.ended_at > 0 then
    put_ended(queue, task, task.line)
  elseif added[i] == 1 then
    append(queue, key, task.priority, task.line, math.min(due_of(task.line), now), task.notes)
  end
end
save()
return {woken, added}
