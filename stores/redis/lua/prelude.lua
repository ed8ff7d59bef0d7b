-- KEYS[1] is the lane's root, and KEYS[3] onwards are the roots of shards in that lane.
-- KEYS[2] is this call's own, and exists only once the call is void: see void.lua. As it is missing,
-- a Cluster answers TRYAGAIN while the slot is being moved, rather than run on half of the keys.
-- ARGV[1] is the time or empty, [2] the wake-up channel and sender, [3] the lane's number.
-- A script's own arguments start at 4, and it returns {woken, result}.
local call, root = redis.call, KEYS[1]
local META = root .. 'meta:store'  -- a hash of the format, and of counters
if call('EXISTS', KEYS[2]) == 1 then return redis.error_reply('ERR this call came too late') end
local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

local woken = {}
local function wake(topic, delay)
  local channel, sender = string.match(ARGV[2], '^(.*)\t(.*)$')
  woken[#woken + 1], woken[#woken + 2] = topic, delay
  redis.pcall('PUBLISH', channel, string.format('%s\t%d\t', sender, delay) .. topic)
end

-- One call for many members, in pieces, as `unpack` has a limit.
local function call_all(command, key, args)
  for first = 1, #args, 4000 do
    call(command, key, unpack(args, first, math.min(first + 3999, #args)))
  end
end

-- What a script reads is counted against `room`, so that it ends before it holds Redis up for long.
-- Nothing tells a value's size before it is read, and so values are read in small pieces,
-- which grow only while the values are small.
local STEP_BYTES, CLAIM_BYTES, ROW_BYTES = 1048576, 4194304, 1024  -- see steps.py
local room, piece_size = STEP_BYTES, 1

-- Up to `count` values, from `read(first, last)`, and whether the room ended before they did.
local function read_some(count, read)
  local values, first = {}, 1
  while first <= count do
    if room <= 0 then return values, true end
    local last, before = math.min(first + piece_size - 1, count), room
    local piece = read(first, last)
    for i = 1, #piece do
      values[first + i - 1], room = piece[i], room - ROW_BYTES - #(piece[i] or '')
    end
    piece_size = before - room > STEP_BYTES / 4 and 1 or math.min(2 * piece_size, 8)
    if #piece <= last - first then break end
    first = last + 1
  end
  return values, false
end

local function read_fields(key, fields)
  return read_some(#fields, function(first, last) return call('HMGET', key, unpack(fields, first, last)) end)
end

local function read_list(key, skip, count)
  return read_some(count, function(first, last) return call('LRANGE', key, skip + first - 1, skip + last - 1) end)
end

-- For values that are known to be small.
local function read_all(key, fields)
  local values = {}
  for first = 1, #fields, 4000 do
    local piece = call('HMGET', key, unpack(fields, first, math.min(first + 3999, #fields)))
    if #fields <= 4000 then return piece end
    for i = 1, #piece do values[first + i - 1] = piece[i] end
  end
  return values
end

-- A whole number as text. Given a round one, Redis 7.2.0 to 7.2.4 would write 1.7e+15.
local function digits(number)
  return string.format('%d', number)
end

-- `meta:expiring` has the names of keys that are to go, sorted by when: see `tidy` in tasks.lua.
-- Redis' own expiry won't do for a key that a promise rests on, as it may then evict that key.
local function expire_at(key, time)
  call('ZADD', root .. 'meta:expiring', 'GT', digits(time), key)
end

local function persist(key)
  call('ZREM', root .. 'meta:expiring', key)
end

local function first_score(key)
  return tonumber(call('ZRANGE', key, 0, 0, 'WITHSCORES')[2])
end
