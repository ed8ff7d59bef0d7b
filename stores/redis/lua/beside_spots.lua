-- What lies beside a spot's record. See contract/spot_data.py.
--   spot-logs:<id>           hash from each log's name to the number of its first item
--   spot-log:<name>\t<id>    list of its items
--   spot-answers:<id>        hash from a digest to its answer
--   spot-answer-ends:<id>    sorted set of those digests, by when they go
local function log_key(id, name)
  return root .. 'spot-log:' .. name .. '\t' .. id
end

local function write_log(id, name, first, start, items)
  local logs, key = root .. 'spot-logs:' .. id, log_key(id, name)
  local base = tonumber(call('HGET', logs, name))
  if #items > 0 then
    local length = call('LLEN', key)
    if not base or start < base or start > base + length then
      call('UNLINK', key)
      base, length = start, 0
    end
    local known = math.min(base + length - start, #items)
    for i = 1, known do call('LSET', key, digits(start - base + i - 1), items[i]) end
    local new = {}
    for i = known + 1, #items do new[i - known] = items[i] end
    call_all('RPUSH', key, new)
  end
  base = base or first
  if first > base then call('LTRIM', key, digits(first - base), -1) end
  call('HSET', logs, name, digits(math.max(base, first)))
end

local function drop_logs(id, but)
  for _, name in ipairs(call('HKEYS', root .. 'spot-logs:' .. id)) do
    if not but[name] then
      call('UNLINK', log_key(id, name))
      call('HDEL', root .. 'spot-logs:' .. id, name)
    end
  end
end

-- If they are `whole`, the spot has no others.
local function write_logs(id, writes, whole)
  local names = {}
  for _, write in ipairs(writes) do
    names[write[1]] = true
    write_log(id, unpack(write))
  end
  if whole then drop_logs(id, names) end
end

local function write_answers(id, new)
  if #new == 0 then return end
  local answers, ends, last = root .. 'spot-answers:' .. id, root .. 'spot-answer-ends:' .. id, 0
  local old = call('ZRANGEBYSCORE', ends, '-inf', digits(now), 'LIMIT', 0, 100 + #new)
  call_all('HDEL', answers, old)
  call_all('ZREM', ends, old)
  for _, answer in ipairs(new) do
    call('HSET', answers, answer[1], answer[2])
    call('ZADD', ends, digits(now + answer[3]), answer[1])
    last = math.max(last, now + answer[3])
  end
  expire_at(answers, last)
  expire_at(ends, last)
end

local function remove_data(id)
  drop_logs(id, {})
  for _, key in ipairs({root .. 'spot-answers:' .. id, root .. 'spot-answer-ends:' .. id}) do
    if call('UNLINK', key) == 1 then persist(key) end
  end
end
