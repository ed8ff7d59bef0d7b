#!lua
-- Arguments: the shards' numbers as bytes, then for each timer its id and its settings.
-- Returns false, and changes nothing, if the timers to be replaced are too big for one call.
--use prelude
--use shard
local REPLACE, EARLIER, UPDATE = 0, 2, 3
local PARKED = 7258118400000000  -- LAST_US of the contract
local byte, sub, pack, unpack_struct = string.byte, string.sub, struct.pack, struct.unpack
local stored, ids_at, settings_at = 0, {}, {}
for place = 1, #ARGV[4] do ids_at[place], settings_at[place] = {}, {} end
for i = 5, #ARGV, 2 do
  local place = byte(ARGV[i + 1]) + 1
  local n = #ids_at[place] + 1
  ids_at[place][n], settings_at[place][n] = ARGV[i], ARGV[i + 1]
end

-- See `IfExists`. Both texts begin with the period and the cron.
local function is_same_schedule(if_exists, called, due, new, old_due, set_at, old)
  local every, cron = string.match(new, '^(%d*)\t([^\t]*)\t')
  if sub(old, 1, #every + #cron + 2) ~= sub(new, 1, #every + #cron + 2) or old_due == PARKED then return false end
  if if_exists == UPDATE then return every .. cron ~= '' or old_due - set_at == due - called end
  return old_due == due or (every ~= '' and old_due > due and (old_due - due) % every == 0 and old_due - every <= called)
end

local shards, olds_at = {}, {}
room = CLAIM_BYTES
for place, ids in ipairs(ids_at) do
  shards[place] = shard_at(KEYS[place + 2])
  local olds, cut = read_fields(shards[place].timers, ids)
  if cut then return {woken, false} end
  olds_at[place] = olds
end

local score, score_of  -- Redis is slow to turn a number into text, and many timers share theirs
for place, ids in ipairs(ids_at) do
  local shard, olds, settings = shards[place], olds_at[place], settings_at[place]
  local new, dues, records, n, soonest = {}, {}, {}, 0, math.huge
  for i = 1, #ids do
    local id = ids[i]
    local _, if_exists, relative, due, max_wait, priority, ago, rest = unpack_struct('>BBBddhd', settings[i])
    local called = now - ago
    if relative == 1 then due = due + called end
    local old, set_at, first, last, wins = new[id] or olds[i], called, called, 0, true
    if old and #old >= RECORD_SIZE then
      local old_due, old_set_at
      old_due, old_set_at, first, last = unpack_struct(RECORD, old)
      if if_exists < UPDATE then
        wins = if_exists == REPLACE or (if_exists == EARLIER and due < old_due) or old_due == PARKED
        if max_wait >= 0 and first + max_wait < due then due = first + max_wait end
      elseif is_same_schedule(if_exists, called, due, sub(settings[i], rest), old_due, old_set_at, sub(old, RECORD_SIZE + 1)) then
        due, set_at = old_due, old_set_at
      else
        first = called
      end
    end
    if wins then
      local record = pack(RECORD, due, set_at, first, last, priority) .. sub(settings[i], rest)
      if due ~= score_of then score, score_of = string.format('%d', due), due end
      new[id], dues[n + 1], dues[n + 2], records[n + 1], records[n + 2] = record, score, id, id, record
      n, stored = n + 2, stored + 1
      if due < soonest then soonest = due end
    end
  end
  if n > 0 then
    put_timers(shard, dues, records)
    -- A scanner already means to wake for an earlier timer, and will then see these.
    if new[call('ZRANGE', shard.due, '0', '0')[1]] then
      wake('t' .. byte(ARGV[4], place), math.max(soonest - now, 0))
    end
  end
end
return {woken, stored}
