#!lua flags=allow-oom
-- Arguments: the queue, then for each batch its key; its fence, action, delay and the positions
-- that are done; and an error.
--use prelude
--use keys
local ACK_ALL, BURY, FAIL, RELEASE, TOUCH, ISOLATE, ABANDON = 0, 2, 3, 4, 5, 6, 7
local queue, names, left, emptied = queue_of(ARGV[4]), {}, {}, {}
room = CLAIM_BYTES
for i = 5, #ARGV, 3 do names[#names + 1] = ARGV[i] end

local function remove_some(key, positions, reason)
  local list, done, kept = queue.lists .. key.name, {}, {}
  for i = 1, #positions, 8 do done[sub(positions, i, i + 7)] = true end
  local batch = call('LRANGE', list, 0, key.held - 1)
  for _, entry in ipairs(batch) do
    if not done[sub(entry .. '\0\0\0\0\0\0\0\0', 1, 8)] then
      table.insert(kept, 1, entry)
    elseif reason then
      bury(queue, key, entry, reason)
    end
  end
  call('LTRIM', list, #batch, -1)
  call_all('LPUSH', list, kept)
  if kept[1] then key.first_due = due_of(kept[#kept]) end
  removed(queue, key, key.held - #kept)
end

for n, key in ipairs(load(queue, names)) do
  local fence, action, delay, rest = unpack_struct('>dBd', ARGV[3 * n + 3])
  left[n] = false
  if key.fence == fence then
    if action == ACK_ALL then
      local list = queue.lists .. key.name
      if key.held == key.size then emptied[#emptied + 1] = list else call('LTRIM', list, key.held, -1) end
      removed(queue, key, key.held)
    elseif rest <= #ARGV[3 * n + 3] then
      remove_some(key, sub(ARGV[3 * n + 3], rest), action == BURY and ARGV[3 * n + 4])
    end
    if key.held > 0 then
      if action == FAIL then
        key.singly, key.crashed = math.max(key.singly, key.held), 0
        key.held, key.fence, key.ends = 0, 0, now + delay
      elseif action == RELEASE then
        release(key, delay)
        queue.news = true
      elseif action == ABANDON then
        key.crashed = ABANDONED + math.min(key.crashed % ABANDONED, 1)
      elseif action == TOUCH or action == ISOLATE then
        key.ends, key.crashed = now + delay, action == ISOLATE and ALONE or key.crashed
      end
      changed(queue, key)
    end
    left[n] = key.size
  end
end
if #emptied > 0 then
  local first = table.remove(emptied)
  call('DEL', first)
  call_all('DEL', first, emptied)
end
save()
return {woken, left}
