-- The short way to add tasks: for a key that has none yet and gets just one, in an unsorted queue.

-- `names` has a key for each task to come. Those that are loaded after this go the long way.
local function look_at_keys(queue, names)
  local states, seen, sorted = read_all(queue.states, names), {}, queue.sorted
  for i = 1, #names do
    local name = names[i]
    if sorted or states[i] or seen[name] then key_of(queue, name, states[i]) end
    seen[name] = true
  end
  queue.new_states, queue.new_ready, queue.new_count = {}, {}, 0
end

-- As `append`, for a line that has no zero byte.
local function add_task(queue, name, priority, line, since)
  local key = queue.loaded[name]
  if key or #line > LONGEST_LINE then
    count(queue, 'p')
    return append(queue, key or key_of(queue, name, false), priority, line, since)
  end
  local n, states, ready = 2 * queue.new_count, queue.new_states, queue.new_ready
  since, queue.new_count = since or next_number(), queue.new_count + 1
  states[n + 1], states[n + 2] = name, pack('>c0hdc0', NEW_HEAD, priority, since, line)
  ready[n + 1], ready[n + 2] = score_texts[-priority], pack('>dc0', since, name)
end

-- Before `save`.
local function save_new_keys(queue)
  if queue.new_count == 0 then return end
  if not queue.settings.paused and call('EXISTS', queue.ready) == 0 then wake('q' .. queue.name, 0) end
  call_all('HSET', queue.states, queue.new_states)
  call_all('ZADD', queue.ready, queue.new_ready)
  queue.added = queue.added + queue.new_count
  count(queue, 'p', queue.new_count)
end
