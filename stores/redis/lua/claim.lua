#!lua flags=allow-oom
-- Arguments: queue, a key or empty, most keys, most entries a key, lease, and the error for an
-- entry that killed its process.
--use prelude
--use keys
local queue, only = queue_of(ARGV[4]), ARGV[5]
local count = math.min(tonumber(ARGV[6]), STEP_BYTES / ROW_BYTES)
local limit, lease = tonumber(ARGV[7]), tonumber(ARGV[8])
room = CLAIM_BYTES
local fence, rows, buried = 0, {}, {}

local function take(key)
  if key.size == 0 or key.ends > now or #rows == count or room <= 0 then return end
  local list = queue.lists .. key.name
  if key.fence == 0 and key.ends > 0 then key.since = key.ends end  -- claimed by name, after a backoff
  if key.crashed == ALONE then
    local entry = call('LINDEX', list, 0) or ''
    bury(queue, key, entry, ARGV[9])
    call('LPOP', list)
    removed(queue, key, 1)
    buried[#buried + 1], room = key.name, room - #entry
  elseif key.fence > 0 and key.crashed >= ABANDONED then
    release(key, 0)
  elseif key.fence > 0 then
    key.singly, key.crashed, key.held, key.fence, key.ends = math.max(key.singly, key.held), 1, 0, 0, 0
  end
  local entries, cut = read_list(list, 0, key.singly > 0 and 1 or math.min(key.size, limit))
  changed(queue, key)
  -- A batch is cut short only if it has the whole claim to itself.
  if cut and (#rows > 0 or #entries == 0) then return end
  if #entries == 0 then
    queue.added, key.size = queue.added - key.size, 0
    return
  end
  key.first_due = due_of(entries[1])
  if fence == 0 then fence = next_number() end
  key.fence, key.ends, key.held, key.attempt = fence, now + lease, #entries, key.attempt + 1
  rows[#rows + 1] = {key.name, key.attempt, key.crashed, entries}
end

-- `members` are in `set`. One whose state says otherwise is what damage left behind.
local function visit(set, members, skip, action)
  local names = {}
  for i = 1, #members do names[i] = sub(members[i], skip + 1) end
  for i, key in ipairs(load(queue, names)) do
    if key.set ~= set or key.member ~= members[i] then
      call('ZREM', set, members[i])
      if not key.set then key.size = call('LLEN', queue.lists .. key.name) end
      changed(queue, key)
    else
      action(key)
    end
  end
end

if only ~= '' then
  take(load(queue, {only})[1])
else
  local rested = call('ZRANGEBYSCORE', queue.delayed, '-inf', now, 'LIMIT', 0, 1000)
  if #rested > 0 then
    visit(queue.delayed, rested, 0, function(key)
      key.since, key.ends = key.ends, 0
      changed(queue, key)
    end)
    save()
  end
  visit(queue.leased, call('ZRANGEBYSCORE', queue.leased, '-inf', now, 'LIMIT', 0, count), 0, take)
  if #rows < count then
    visit(queue.ready, call('ZRANGE', queue.ready, 0, count - #rows - 1), 8, take)
  end
end
save()
return {woken, {fence, wait_of(queue), buried, rows}}
