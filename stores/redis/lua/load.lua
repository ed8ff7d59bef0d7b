#!lua
-- Entries from an export. Arguments: how long they are remembered, then a JSON array of entries.
-- Times are strings, as cjson would round them.
--use prelude
--use keys
local span, added = tonumber(ARGV[4]), 0
for _, row in ipairs(cjson.decode(ARGV[5])) do
  local name, key_name, priority, set_at, due_at, body, unique, died_at, attempts, reason = unpack(row)
  local seen, queue = root .. 'seen:' .. name .. '\t' .. key_name .. '\t' .. unique, queue_of(name)
  if (tonumber(call('GET', seen)) or 0) <= now then
    if died_at then
      local entry = pack(ENTRY, 0, set_at, due_at, priority) .. body
      bury(queue, {name = key_name, attempt = attempts}, entry, reason, tonumber(died_at))
      queue.emptied = true
    else
      append(queue, load(queue, {key_name})[1], priority, set_at, due_at, tonumber(due_at), body)
    end
    call('SET', seen, digits(now + span))
    expire_at(seen, now + span)
    added = added + 1
  end
end
save()
return {woken, added}
