#!lua flags=allow-oom
-- Arguments: queue, a key or empty, most keys, most entries a key, lease, the error for an entry
-- that killed its process, and on a Cluster the allowances that the home lane has given, as JSON.
-- Without those, a Cluster's queue with limits gives no batch, but the tenants to ask about.
--use prelude
--use keys
local queue, only = queue_of(ARGV[4]), ARGV[5]
local wanted = math.min(tonumber(ARGV[6]), STEP_BYTES / ROW_BYTES)
local limit, lease = tonumber(ARGV[7]), tonumber(ARGV[8])
local settings, fence, rows, buried, to_ask = queue.settings, 0, {}, {}, false
room = CLAIM_BYTES

-- End a lease that has run out.
local function recover(key)
  if has_notes(queue, key) then
    local batch, placeholders = call('LRANGE', queue.lists .. key.name, 0, key.held - 1), {}
    for i, entry in ipairs(batch) do placeholders[i] = note_of(queue, key, ENDED, entry) end
    take_out(queue, key, batch, placeholders)
    if key.fence == 0 then return end
  end
  changed(queue, key)
  if key.crashed >= ABANDONED then return release(key, 0) end
  count(queue, 'f')
  if key.crashed == ALONE then
    local entry = call('LINDEX', queue.lists .. key.name, 0) or ''
    bury(queue, key, entry, ARGV[9])
    take_out(queue, key, {entry}, {true})
    buried[#buried + 1], room = key.name, room - #entry
  else
    key.singly, key.crashed, key.held, key.fence, key.ends = math.max(key.singly, key.held), 1, 0, 0, 0
  end
end

-- Lease up to `most` of its entries. Returns its row, if it did.
local function take(key, most)
  if key.size == 0 or key.ends > now or #rows == wanted or room <= 0 then return end
  if key.fence > 0 then
    recover(key)
  elseif key.ends > 0 then  -- claimed by name, after a backoff
    key.since = key.ends
  end
  local list, entries, cut = queue.lists .. key.name, nil, false
  if key.size == 1 or key.singly > 0 then
    entries = call('LRANGE', list, '0', '0')
    room = room - ROW_BYTES - #(entries[1] or '')
  else
    entries, cut = read_list(list, 0, math.min(key.size, most or limit))
  end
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
  local row = {key.name, key.attempt, key.crashed, entries}
  if queue.noted ~= false and has_notes(queue, key) then
    for i, entry in ipairs(entries) do
      row[4 + i] = note_of(queue, key, PROGRESS, entry) or ''
      room = room - #row[4 + i]
    end
  end
  rows[#rows + 1] = row
  return row
end

local function due_in(set, most)
  return call('ZRANGEBYSCORE', set, '-inf', format('%d', now), 'LIMIT', '0', most or '1000')
end

local function end_backoffs()
  visit(queue, queue.delayed, due_in(queue.delayed), 0, function(key)
    key.since, key.ends = key.ends, 0
    changed(queue, key)
  end)
end

-- The short way is for a ready key with one untried entry. Its row is one string, of the key, a
-- newline and the entry, as Redis is slow to send a table.
local function take_ready(members)
  local names, taken, states, leases = {}, {}, {}, {}
  for i = 1, #members do names[i] = sub(members[i], 9) end
  local records, ends, count = read_all(queue.states, names), format('%d', now + lease), 0
  local may_go_short, lists, loaded = call('EXISTS', part(queue, 'noted')) == 0, queue.lists, queue.loaded
  for i = 1, #members do
    if room <= 0 then break end
    local name, record, entry = names[i], records[i], nil
    if may_go_short and record and #record == STATE_SIZE and not loaded[name] then
      local old_fence, old_ends, since, size, held, attempt, singly, priority, crashed = unpack_struct(STATE, record)
      local is_untried = old_fence + old_ends + held + attempt + singly + crashed == 0
      entry = is_untried and size == 1 and since == unpack_struct('>d', members[i]) and call('LINDEX', lists .. name, '0')
      if entry then
        if fence == 0 then fence = next_number() end
        count = count + 1
        states[2 * count - 1], states[2 * count] = name, pack(STATE, fence, now + lease, since, 1, 1, 1, 0, priority, 0)
        leases[2 * count - 1], leases[2 * count], taken[count] = ends, name, members[i]
        rows[#rows + 1], room = name .. '\n' .. entry, room - ROW_BYTES - #entry
      end
    end
    if not entry then
      local key = key_of(queue, name, record)
      if is_member(queue, key, queue.ready, members[i]) then take(key) end
    end
  end
  call_all('HSET', queue.states, states)
  call_all('ZADD', queue.leased, leases)
  if taken[1] and #taken == #members then
    call('ZREMRANGEBYRANK', queue.ready, '0', #taken - 1)
  else
    call_all('ZREM', queue.ready, taken)
  end
end

local function claim_in_order()
  if only ~= '' then return take(load(queue, {only})[1]) end
  end_backoffs()
  save()
  visit(queue, queue.leased, due_in(queue.leased, wanted), 0, take)
  if #rows < wanted then take_ready(call('ZRANGE', queue.ready, 0, wanted - #rows - 1)) end
end

--use claim_in_turn

if queue.sorted and not settings.paused then claim_in_turn() elseif not settings.paused then claim_in_order() end
save()
end_sorting(queue)
return {woken, {fence, wait_of(queue), buried, rows, settings.start_within or false, to_ask}}
