#!lua
-- Arguments: how long ids are remembered, then for each entry its queue, key, priority, body and,
-- to deduplicate, a tab and its id.
--use prelude
--use keys
--use new_keys
local span, wanted = tonumber(ARGV[4]), {}
for i = 5, #ARGV, 5 do
  local queue = queues[ARGV[i]] or queue_of(ARGV[i])
  local names = wanted[queue] or {}
  names[#names + 1], wanted[queue] = ARGV[i + 1], names
end
look_at_keys(wanted)

for i = 5, #ARGV, 5 do
  local queue, name, id = queues[ARGV[i]], ARGV[i + 1], ARGV[i + 4]
  local seen = id ~= '' and root .. 'seen:' .. queue.name .. '\t' .. name .. id
  if not seen or (tonumber(call('GET', seen)) or 0) <= now then
    local key, priority = queue.loaded[name], tonumber(ARGV[i + 2])
    if key then
      append(queue, key, priority, now, now, nil, ARGV[i + 3])
      count(queue, 'p')
    else
      append_first(queue, name, priority, now, now, nil, ARGV[i + 3])
    end
    if seen then
      call('SET', seen, digits(now + span))
      expire_at(seen, now + span)
    end
  end
end
save_new_keys(wanted)
save()
return {woken, 0}
