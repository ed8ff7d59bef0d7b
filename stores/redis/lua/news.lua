-- A lane's spots, under its root:
--   spot-record:<id>        hash: type, owner, epoch, write, offer, note, cursor, state, and any tenant
--   letters:<id>            list of the letters after `cursor`
--   spot-ids                sorted set of all ids
--   spots-of:<tenant>       the same for one tenant, other than the default
--   owned:<owner>\t<type>   set of ids, and `holdings`, a set of those pairs
--   news:<boot>             set of the ids that the boot should look at; it expires
--   alarms:<type>           sorted set of those that are asleep, by when they are due
local ASLEEP = '~'
local news, alarm_is_set = {}, false

local function set_alarm(id, type, at)
  call('ZADD', root .. 'alarms:' .. type, at, id)
  alarm_is_set = true
end

local function tell(boot, id)
  if boot == '' or string.sub(boot, 1, 1) == '!' then return end
  if boot == ASLEEP then return set_alarm(id, call('HGET', root .. 'spot-record:' .. id, 'type'), 0) end
  news[boot] = news[boot] or {}
  table.insert(news[boot], id)
end

local function send_news()
  if alarm_is_set then wake('s' .. ASLEEP, tonumber(ARGV[3])) end
  for boot, ids in pairs(news) do
    local key = root .. 'news:' .. boot
    if call('EXISTS', key) == 0 then wake('s' .. boot, tonumber(ARGV[3])) end
    call_all('SADD', key, ids)
    expire_at(key, now + 600000000)
  end
end
