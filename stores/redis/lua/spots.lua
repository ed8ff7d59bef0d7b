#!lua flags=allow-oom
-- Arguments: the action, then its own. See `SpotStore`.
--use prelude
--use news
--use beside_spots
local SAVE, GIVE, DELETE, ACCEPT, DECLINE, SLEEP = 0, 1, 2, 3, 4, 5
local holdings, actions, joined, left = root .. 'holdings', {}, {}, {}

local function note(groups, owner, type, id)
  local group = owner .. '\t' .. type
  groups[group] = groups[group] or {}
  table.insert(groups[group], id)
end

local function leave(id, type, owner)
  note(left, owner, type, id)
  if owner == ASLEEP then call('ZREM', root .. 'alarms:' .. type, id) end
end

local function switch(id, type, from, to, new_type)
  local key = root .. 'spot-record:' .. id
  call('HSET', key, 'owner', to, 'write', '0', 'offer', '')
  call('HINCRBY', key, 'epoch', '1')
  leave(id, type, from)
  note(joined, to, new_type or type, id)
end

local function set_tenant(id, tenant)
  if tenant == '' then return end
  call('HSET', root .. 'spot-record:' .. id, 'tenant', tenant)
  call('ZADD', root .. 'spots-of:' .. tenant, '0', id)
end

function actions.create(rows)
  local least, epochs = (tonumber(call('HGET', META, 'epoch')) or 0) + 1, {}
  for i, row in ipairs(cjson.decode(rows)) do
    local id, type, owner, state, letters, above, wake_in, tenant = unpack(row)
    local epoch = math.max(least, above + 1)
    epochs[i] = 0
    if call('ZADD', root .. 'spot-ids', '0', id) == 1 then
      call('HSET', root .. 'spot-record:' .. id, 'type', type, 'owner', owner, 'epoch', digits(epoch), 'write', '0',
        'offer', '', 'note', '', 'cursor', '0', 'state', state)
      set_tenant(id, tenant)
      call_all('RPUSH', root .. 'letters:' .. id, letters)
      note(joined, owner, type, id)
      if owner ~= ASLEEP then tell(owner, id) end
      if wake_in ~= cjson.null then set_alarm(id, type, now + wake_in) end
      epochs[i] = epoch
    end
  end
  return epochs
end

-- Returns its owner.
local function remove(id)
  local key = root .. 'spot-record:' .. id
  local type, owner, epoch, tenant = unpack(call('HMGET', key, 'type', 'owner', 'epoch', 'tenant'))
  call('UNLINK', key, root .. 'letters:' .. id)
  call('ZREM', root .. 'spot-ids', id)
  if tenant then call('ZREM', root .. 'spots-of:' .. tenant, id) end
  call('HSET', META, 'epoch', digits(math.max(epoch, tonumber(call('HGET', META, 'epoch')) or 0)))
  remove_data(id)
  leave(id, type, owner)
  return owner
end

local function change(id, epoch, write, verb, to, state, cursor, reason, new_type, wake_in, logs, new_answers, anew_for)
  local key, letters = root .. 'spot-record:' .. id, root .. 'letters:' .. id
  local type, owner, its_epoch, its_write, offer, its_cursor =
    unpack(call('HMGET', key, 'type', 'owner', 'epoch', 'write', 'offer', 'cursor'))
  local answers = verb == ACCEPT or verb == DECLINE
  if tonumber(its_epoch) ~= epoch then return false end
  if answers and (write ~= tonumber(its_write) or offer == '') then return false end
  if not answers and write <= tonumber(its_write) then return false end
  if verb == DELETE then
    local read = math.max(cursor - its_cursor, 0)
    room = math.max(room, 1)
    local unread = read_list(letters, read, call('LLEN', letters) - read)
    if #unread > 0 then return unread end
    remove(id)
    return {}
  end
  if anew_for ~= cjson.null then
    local tenant = call('HGET', key, 'tenant')
    if tenant then call('ZREM', root .. 'spots-of:' .. tenant, id) end
    call('HDEL', key, 'tenant')
    set_tenant(id, anew_for)
    remove_data(id)
  end
  if logs ~= cjson.null then write_logs(id, logs, state ~= cjson.null) end
  write_answers(id, new_answers)
  if cursor > tonumber(its_cursor) then
    call('LTRIM', letters, cursor - its_cursor, -1)
    call('HSET', key, 'cursor', cursor)
  end
  offer = verb == SAVE and to or ''
  if state ~= cjson.null then
    call('HSET', key, 'write', write, 'offer', offer, 'note', reason, 'state', state)
  elseif verb ~= ACCEPT then
    call('HSET', key, 'write', write, 'offer', offer, 'note', reason)
  end
  if new_type == cjson.null then new_type = type end
  if new_type ~= type then call('HSET', key, 'type', new_type) end
  if verb == SLEEP then
    switch(id, type, owner, ASLEEP, new_type)
    if call('EXISTS', letters) == 1 then
      set_alarm(id, new_type, 0)
    elseif wake_in ~= cjson.null then
      set_alarm(id, new_type, now + wake_in)
    end
  elseif verb == GIVE or verb == ACCEPT then
    switch(id, type, owner, to, new_type)
  elseif new_type ~= type then
    note(left, owner, type, id)
    note(joined, owner, new_type, id)
  end
  if answers then tell(owner, id) end
  if to ~= '' and (verb == SAVE or call('EXISTS', letters) == 1) then tell(to, id) end
  return {}
end

function actions.change(rows)
  local results = {}
  for i, row in ipairs(cjson.decode(rows)) do results[i] = change(unpack(row)) end
  return results
end

-- Ends early once the room is used up.
function actions.look(rows, limit)
  local records = {}
  for i, row in ipairs(cjson.decode(rows)) do
    if room <= 0 then break end
    local id, read = row[1], row[2]
    local key = root .. 'spot-record:' .. id
    local f = call('HMGET', key, 'type', 'owner', 'epoch', 'write', 'offer', 'note', 'cursor', 'tenant')
    records[i] = false
    if f[1] then
      local state, skip = cjson.null, 0
      if read == cjson.null then state = call('HGET', key, 'state') or '' else skip = math.max(read - f[7], 0) end
      local letters, cut = read_list(root .. 'letters:' .. id, skip, tonumber(limit))
      if state ~= cjson.null then room = room - #state end
      records[i] = {id, f[1], f[2], tonumber(f[3]), tonumber(f[4]), f[5], f[6], tonumber(f[7]), state,
        cut or #letters == tonumber(limit), f[8] or '', unpack(letters)}
    end
  end
  return cjson.encode(records)
end

function actions.news(boot, limit)
  return call('SPOP', root .. 'news:' .. boot, limit)
end

function actions.holdings()
  local flat = {}
  for i, group in ipairs(call('SMEMBERS', holdings)) do
    flat[2 * i - 1], flat[2 * i] = group, tostring(call('SCARD', root .. 'owned:' .. group))
  end
  return flat
end

function actions.held(owner, type, limit)
  local ids, cursor = {}, '0'
  repeat
    local scan = call('SSCAN', root .. 'owned:' .. owner .. '\t' .. type, cursor, 'COUNT', limit)
    for _, id in ipairs(scan[2]) do ids[#ids + 1] = id end
    cursor = scan[1]
  until cursor == '0' or #ids >= tonumber(limit)
  return ids
end

function actions.adopt(owner, type, boot, limit)
  local ids = call('SRANDMEMBER', root .. 'owned:' .. owner .. '\t' .. type, limit)
  for _, id in ipairs(ids) do
    switch(id, type, owner, boot)
    tell(boot, id)
  end
  return ids
end

-- Returns the wait, or false, and then the ids.
function actions.wake(boot, limit, ...)
  local result = {false}
  for _, type in ipairs({...}) do
    local alarms = root .. 'alarms:' .. type
    for _, id in ipairs(call('ZRANGEBYSCORE', alarms, '-inf', now, 'LIMIT', 0, limit)) do
      switch(id, type, ASLEEP, boot)
      tell(boot, id)
      result[#result + 1] = id
    end
    local due = first_score(alarms)
    if due then result[1] = math.min(due - now, result[1] or math.huge) end
  end
  return result
end

function actions.remind(boot)
  for _, group in ipairs(call('SMEMBERS', holdings)) do
    if string.sub(group, 1, #boot + 1) == boot .. '\t' then
      for _, id in ipairs(call('SMEMBERS', root .. 'owned:' .. group)) do tell(boot, id) end
    end
  end
  return {}
end

function actions.page(least, limit, tenant)
  local ids = tenant == '' and root .. 'spot-ids' or root .. 'spots-of:' .. tenant
  return call('ZRANGEBYLEX', ids, least, '+', 'LIMIT', 0, limit)
end

function actions.erase(tenant)
  local ids = actions.page('-', 100, tenant)
  for _, id in ipairs(ids) do
    local owner = remove(id)
    if owner ~= ASLEEP then tell(owner, id) end
    call('UNLINK', root .. 'feed:' .. id, root .. 'values:' .. id)
  end
  return #ids
end

local result = actions[ARGV[4]](unpack(ARGV, 5))
for group, ids in pairs(left) do
  call_all('SREM', root .. 'owned:' .. group, ids)
  if call('EXISTS', root .. 'owned:' .. group) == 0 then call('SREM', holdings, group) end
end
for group, ids in pairs(joined) do
  call_all('SADD', root .. 'owned:' .. group, ids)
  call('SADD', holdings, group)
end
send_news()
return {woken, result}
