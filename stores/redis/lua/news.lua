-- A lane's spots, under its root:
--   spot:<id>               hash: type, owner, epoch, write, offer, note, cursor, state
--   letters:<id>            list of the letters after `cursor`
--   spots                   sorted set of all ids
--   owned:<owner>\t<type>   set of ids, and `holdings`, a set of those pairs
--   news:<boot>             set of the ids that the boot should look at; it expires
local news = {}
local function tell(boot, id)
  if boot == '' or string.sub(boot, 1, 1) == '!' then return end
  news[boot] = news[boot] or {}
  table.insert(news[boot], id)
end

local function send_news()
  for boot, ids in pairs(news) do
    local key = root .. 'news:' .. boot
    if call('EXISTS', key) == 0 then wake('s' .. boot, tonumber(ARGV[3])) end
    call_all('SADD', key, ids)
    call('EXPIRE', key, 600)
  end
end
