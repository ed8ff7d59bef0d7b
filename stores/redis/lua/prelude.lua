-- KEYS[1] is the lane's root, and KEYS[3] onwards are the roots of shards in that lane.
-- KEYS[2] is this call's own, and exists only once the call is void: see void.lua. As it is missing,
-- a Cluster answers TRYAGAIN while the slot is being moved, rather than run on half of the keys.
-- ARGV[1] is the time or empty, [2] the wake-up channel and sender, [3] the lane's number.
-- A script's own arguments start at 4, and it returns {woken, result}.
local call, root = redis.call, KEYS[1]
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

local function read_all(key, fields)
  local values = {}
  for first = 1, #fields, 4000 do
    local piece = call('HMGET', key, unpack(fields, first, math.min(first + 3999, #fields)))
    if #fields <= 4000 then return piece end
    for i = 1, #piece do values[first + i - 1] = piece[i] end
  end
  return values
end

local function first_score(key)
  return tonumber(call('ZRANGE', key, 0, 0, 'WITHSCORES')[2])
end
