#!lua
-- Arguments: how long ids are remembered, then for each entry its queue, key, priority, body and,
-- to deduplicate, a tab and its id.
--use prelude
--use keys
local span = tonumber(ARGV[4])
for i = 5, #ARGV, 5 do
  local seen = ARGV[i + 4] ~= '' and root .. 'seen:' .. ARGV[i] .. '\t' .. ARGV[i + 1] .. ARGV[i + 4]
  if not seen or (tonumber(call('GET', seen)) or 0) <= now then
    local queue = queue_of(ARGV[i])
    local key = queue.loaded[ARGV[i + 1]] or load(queue, {ARGV[i + 1]})[1]
    append(queue, key, tonumber(ARGV[i + 2]), now, now, nil, ARGV[i + 3])
    count(queue, 'p')
    if seen then call('SET', seen, now + span, 'PX', span / 1000) end
  end
end
save()
return {woken, 0}
