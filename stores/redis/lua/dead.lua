#!lua flags=allow-oom
-- Arguments: "list", queue, least reference. Or "retry" or "discard", queue, references.
--use prelude
--use keys
local action, queue, total = ARGV[4], queue_of(ARGV[5]), 0
if action == 'list' then
  local skip = call('ZCOUNT', queue.dead, '-inf', '(' .. ARGV[6])
  local records, more = read_some(math.huge, function(first, last)
    return call('ZRANGE', queue.dead, skip + first - 1, skip + last - 1)
  end)
  return {woken, {more, records}}
end
for i = 6, #ARGV do
  local record = call('ZRANGEBYSCORE', queue.dead, ARGV[i], ARGV[i])[1]
  if record then
    local name, entry = string.match(sub(record, 21), '^(.-)\t\t\n.-\t\t\n(.*)$')
    call('ZREM', part(queue, 'dead-ids'), dead_id(name, entry, ARGV[i]))
    if action == 'retry' then
      local set_at, due_at, priority, body, _ = now, now, 0, '\n' .. entry, nil
      if #entry >= ENTRY_SIZE then
        _, set_at, due_at, priority = unpack_struct(ENTRY, entry)
        body = sub(entry, ENTRY_SIZE + 1)
      end
      append(queue, load(queue, {name})[1], priority, set_at, due_at, due_at, body)
    end
    total, queue.emptied = total + call('ZREM', queue.dead, record), true
  end
end
save()
return {woken, total}
