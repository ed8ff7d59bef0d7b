-- Ends batches as `rules.settled` would, for keys that have no notes, no retries and no priorities.
-- It follows the line that names the script's `queue`.
local gone, gone_count, left, done = {}, 0, {}, 0
local keep_done, is_counted = queue.settings.keep_done, counts_leases(queue)
local kept_records, kept_order, kept_until = {}, {}, nil

-- Returns a function that keeps a key's task, for the keys that have the same claim as this one.
-- Its notes are what `Notes.dump` gives for one attempt that has succeeded.
local function keeper(record)
  local _, _, _, _, claimed_at, _, _, _, _, _, node, _, _, line_at = unpack_struct(STATE, record)
  local notes = format('{"history":[[%s,%d,%d]]}', node, math.min(claimed_at, now), now)
  local middle = '\t' .. ending_of('done', now, now + keep_done, 1) .. '\t' .. notes .. '\t'
  return function(key_name, its_record)
    local name, n = key_name .. '\t' .. (string.match(its_record, '^[^\t]*\t[^\t]*\t[^\t]*\t([^\t]*)', line_at) or ''), #kept_order
    kept_order[n + 1], kept_order[n + 2] = kept_until, name
    kept_records[n + 1], kept_records[n + 2] = '0', name .. middle .. sub(its_record, line_at)
  end
end

local function is_plain(key, fence)
  if key.fence ~= fence or key.blocked + key.singly > 0 or has_flag(key, CANCELLED) then return false end
  if key.held < key.size and has_flag(key, HAS_PRIORITIES) then return false end
  return key.line or (not keep_done and call('HLEN', part(queue, 'queued', key.name)) == 2 * key.size)
end

local function end_batch(key)
  done = done + key.held
  if key.held == key.size then return remove_all_tasks(queue, key) end
  remove_tasks(queue, key, call('ZRANGE', part(queue, 'order', key.name), '0', digits(key.held - 1)))
  queue.added, queue.news, key.size = queue.added - key.held, true, key.size - key.held
  key.fence, key.ends, key.claimed_at, key.held, key.attempt, key.flags, key.node = 0, 0, 0, 0, 0, 0, ''
  key.version = next_number()
  key.since, key.first_due = key.version, first_due_of(queue, key)
  left[#left + 1] = {key.name, key.size}
  changed(queue, key)
end

local function end_keys(fence, listed)
  local names, n, at, keep = {}, 0, 1, nil
  while at <= #listed do
    n = n + 1
    names[n], at = unpack_struct('s', listed, at)
  end
  local records, with_its_task = read_all(queue.states, names), pack('>dd', fence, 0)
  for i = 1, n do
    local name, record = names[i], records[i]
    local has_line = record and sub(record, 1, 16) == with_its_task
    if has_line and keep_done then
      keep = keep or keeper(record)
      keep(name, record)
    end
    if has_line and not is_counted then
      gone_count = gone_count + 1
      gone[gone_count] = name
    elseif is_plain(key_of(queue, name, record), fence) then
      end_batch(queue.loaded[name])
    else
      left[#left + 1] = {name, false}
    end
  end
end

-- From `first` on, ARGV has how long to keep the tasks at least, and then fences, each with its
-- keys, each of which ends in a zero byte.
-- `left` gets the keys that still have tasks, with how many, or with false if it has left them alone.
local function acknowledge(first)
  if tonumber(ARGV[first]) > (keep_done or 0) then keep_done = tonumber(ARGV[first]) end
  kept_until = keep_done and digits(now + keep_done)
  for i = first + 1, #ARGV, 2 do end_keys(tonumber(ARGV[i]), ARGV[i + 1]) end
  if kept_order[1] then
    call_all('ZADD', kept_of(queue).records, kept_records)
    call_all('ZADD', kept_of(queue).order, kept_order)
    tidy_kept_at(queue, now + keep_done)
  end
  call_all('HDEL', queue.states, gone)
  call_all('ZREM', queue.leased, gone)
  if call('EXISTS', queue.begun) == 1 then call_all('ZREM', queue.begun, gone) end
  queue.added = queue.added - #gone
  if done + #gone > 0 then count(queue, 'd', done + #gone) end
end
