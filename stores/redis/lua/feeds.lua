#!lua flags=allow-oom
-- Arguments: the action, its rows as JSON, and a number. See `FeedStore`. Both keys expire, and if
-- Redis evicts one, its watches are told that they have missed something.
--   feed:<id>     hash: made, last
--   values:<id>   list of the values up to `last`, each behind its time in ms and a tab
--use prelude
local GAP, actions, now_ms = 'gap', {}, math.floor(now / 1000)

function actions.follow(ids, keep_ms)
  local ends = {}
  for i, id in ipairs(ids) do
    local feed, values = root .. 'feed:' .. id, root .. 'values:' .. id
    if call('HSETNX', feed, 'made', digits(now_ms)) == 1 then
      call('HSET', feed, 'last', 0)
      call('DEL', values)
    end
    repeat
      local oldest = call('LINDEX', values, 0)
      local is_old = oldest and tonumber(string.match(oldest, '^%d+')) < now_ms - keep_ms
    until not (is_old and call('LPOP', values))
    call('PEXPIRE', feed, digits(keep_ms))
    call('PEXPIRE', values, digits(keep_ms))
    ends[i] = call('HMGET', feed, 'made', 'last')
  end
  return ends
end

function actions.add(broadcasts, most)
  for _, broadcast in ipairs(broadcasts) do
    local id, epoch, new = unpack(broadcast)
    local feed, values = root .. 'feed:' .. id, root .. 'values:' .. id
    local left_ms = call('PTTL', feed)
    if left_ms > 0 then
      local is_stale = epoch ~= cjson.null and tonumber(call('HGET', root .. 'spot-record:' .. id, 'epoch')) ~= epoch
      if is_stale then new = {GAP} end
      for i = 1, #new do new[i] = string.format('%d\t', now_ms) .. new[i] end
      call_all('RPUSH', values, new)
      call('LTRIM', values, -most, -1)
      call('PEXPIRE', values, digits(left_ms))
      call('HINCRBY', feed, 'last', #new)
      wake('f' .. id, 0)
    end
  end
  return 0
end

function actions.read(wanted)
  local parts = {}
  for i, row in ipairs(wanted) do
    if room <= 0 then break end
    local id, after = unpack(row)
    local made, last = unpack(call('HMGET', root .. 'feed:' .. id, 'made', 'last'))
    local list, unread, values = root .. 'values:' .. id, 0, {}
    if made and tonumber(last) > after then
      local length = call('LLEN', list)
      unread = math.min(last - after, length)
      values = read_list(list, length - unread, unread)
    end
    parts[i] = {made, last, unread - #values, call('EXISTS', root .. 'spot-record:' .. id), values}
  end
  return parts
end

return {woken, actions[ARGV[4]](cjson.decode(ARGV[5]), tonumber(ARGV[6]))}
