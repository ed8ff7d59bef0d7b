#!lua flags=allow-oom
-- Arguments: the action, then its own.
--use prelude
--use journal
local actions, LOOK = {}, 1000

-- Each addition is a queue, a key, an id, a fence or 0, a time or 0, and a text.
function actions.add()
  local CANCELLED, times = 8, {}  -- see keys.lua
  for i = 5, #ARGV, 6 do
    local fence, at, fits = tonumber(ARGV[i + 3]), tonumber(ARGV[i + 4]), true
    if fence > 0 then
      local state = call('HGET', root .. 'task-keys:' .. ARGV[i], ARGV[i + 1])
      local is_whole, its_fence, _, _, _, _, _, _, _, _, flags = pcall(struct.unpack, '>ddIddIIIIB', state)
      fits = is_whole and its_fence == fence and bit.band(flags, CANCELLED) == 0
    end
    if fits then add_entry(owner_of(ARGV[i], ARGV[i + 1], ARGV[i + 2]), at > 0 and at or now, ARGV[i + 5]) end
    times[#times + 1] = fits and now
  end
  return times
end

-- Each reading is a queue, a key, an id, and how many entries to skip.
function actions.read()
  local pages = {}
  for i = 5, #ARGV, 4 do
    local entries, has_more = read_list(JOURNAL .. owner_of(ARGV[i], ARGV[i + 1], ARGV[i + 2]), tonumber(ARGV[i + 3]), 2 ^ 30)
    pages[#pages + 1] = {entries, has_more and 1 or 0}
  end
  return {now, pages}
end

actions['end'] = function()
  return end_journal(owner_of(ARGV[5], ARGV[6], ARGV[7]), ARGV[8])
end

-- Some of those that lie between two bounds.
function actions.owners()
  return call('ZRANGEBYLEX', JOURNALS, ARGV[5], ARGV[6], 'LIMIT', 0, LOOK)
end

function actions.remove()
  for i = 5, #ARGV do
    call('UNLINK', JOURNAL .. ARGV[i])
    call('ZREM', JOURNALS, ARGV[i])
    persist(JOURNAL .. ARGV[i])
  end
end

-- Returns numbers, their outcomes, and how long until others can be taken.
function actions.take()
  local numbers = call('ZRANGEBYSCORE', OUTCOMES_FREE, '-inf', digits(now), 'LIMIT', 0, LOOK)
  local outcomes = read_fields(OUTCOMES, numbers)
  for i = 1, #outcomes do call('ZADD', OUTCOMES_FREE, digits(now + ARGV[5]), numbers[i]) end
  local first = first_score(OUTCOMES_FREE)
  return {numbers, outcomes, first and first - now or false}
end

function actions.scan_outcomes()
  return call('HSCAN', OUTCOMES, ARGV[5], 'COUNT', 4)  -- each may be big
end

function actions.forget()
  call('HDEL', OUTCOMES, unpack(ARGV, 5))
  call('ZREM', OUTCOMES_FREE, unpack(ARGV, 5))
end

return {woken, actions[ARGV[4]]() or false}
