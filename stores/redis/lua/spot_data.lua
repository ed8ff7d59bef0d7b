#!lua flags=allow-oom
-- Arguments: the action, then its own. See `SpotDataStore`.
--use prelude
--use beside_spots
local actions = {}

function actions.logs(id)
  return call('HGETALL', root .. 'spot-logs:' .. id)
end

function actions.read(id, name, start, stop)
  local base = tonumber(call('HGET', root .. 'spot-logs:' .. id, name))
  if not base or tonumber(start) < base then return {} end
  return (read_list(log_key(id, name), start - base, stop - start))
end

local function answer_of(id, digest)
  local ends = tonumber(call('ZSCORE', root .. 'spot-answer-ends:' .. id, digest)) or 0
  local body = ends > now and call('HGET', root .. 'spot-answers:' .. id, digest)
  room = room - ROW_BYTES - #(body or '')
  return body, ends - now
end

function actions.answers(wanted)
  local bodies = {}
  for i, pair in ipairs(cjson.decode(wanted)) do
    if room <= 0 then break end
    bodies[i] = answer_of(unpack(pair))
  end
  return bodies
end

function actions.having(...)
  local found = {}
  for _, id in ipairs({...}) do
    if call('EXISTS', root .. 'spot-answers:' .. id) == 1 then found[#found + 1] = id end
  end
  return found
end

function actions.page(id, cursor)
  local scan, rows = call('ZSCAN', root .. 'spot-answer-ends:' .. id, cursor, 'COUNT', 20), {}
  for i = 1, #scan[2], 2 do
    local body, lasts = answer_of(id, scan[2][i])
    if body then rows[#rows + 1] = {scan[2][i], body, lasts} end
  end
  return {scan[1], rows}
end

function actions.load(id, logs, answers)
  if call('EXISTS', root .. 'spot-record:' .. id) == 1 then return 0 end
  write_logs(id, cjson.decode(logs), false)
  write_answers(id, cjson.decode(answers))
  return 1
end

return {woken, actions[ARGV[4]](unpack(ARGV, 5))}
