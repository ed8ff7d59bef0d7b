-- The short way to add entries: for a key that has none yet and gets just one, in an unsorted queue.
-- Call `look_at_keys` first. A key that is in `queue.loaded` after that goes the long way, by `append`.

-- `wanted` has the names of keys by their queue, one for each entry to come.
local function look_at_keys(wanted)
  for queue, names in pairs(wanted) do
    local states, seen, sorted = read_all(queue.states, names), {}, queue.sorted
    for i = 1, #names do
      local name = names[i]
      if sorted or states[i] or seen[name] then key_of(queue, name, states[i]) end
      seen[name] = true
    end
    queue.new_states, queue.new_ready, queue.new_count = {}, {}, 0
  end
end

-- The arguments are those of `append`.
local function append_first(queue, name, priority, set_at, due_at, since, body)
  local position, n = next_number(), 2 * queue.new_count
  local size = call('RPUSH', queue.lists .. name, pack(ENTRY, position, set_at, due_at, priority) .. body)
  local states, ready = queue.new_states, queue.new_ready
  since, queue.new_count = since or position, queue.new_count + 1
  states[n + 1], states[n + 2] = name, pack(STATE, 0, 0, since, size, 0, 0, 0, priority, 0)
  ready[n + 1], ready[n + 2] = score_texts[-priority], pack('>dc0', since, name)
end

-- Before `save`.
local function save_new_keys(wanted)
  for queue in pairs(wanted) do
    if queue.new_count > 0 then
      if not queue.settings.paused and call('EXISTS', queue.ready) == 0 then wake('q' .. queue.name, 0) end
      call_all('HSET', queue.states, queue.new_states)
      call_all('ZADD', queue.ready, queue.new_ready)
      queue.added = queue.added + queue.new_count
      count(queue, 'p', queue.new_count)
    end
  end
end
