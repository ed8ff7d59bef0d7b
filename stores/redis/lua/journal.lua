-- What the scripts that touch journals share. Under the lane's root:
--   journal:<owner>    a list of a time, a tab and a text. An owner is a key, a queue and an id.
--   journals           the owners, in the order of their bytes
--   outcomes           hash from a number to a queue, a tab, and a record as in ended.lua
--   outcomes-free      those numbers, sorted by when they can be taken
local JOURNAL, JOURNALS = root .. 'journal:', root .. 'journals'
local OUTCOMES, OUTCOMES_FREE = root .. 'outcomes', root .. 'outcomes-free'

local function owner_of(queue_name, key_name, id)
  return key_name .. '\t' .. queue_name .. '\t' .. id
end

local function add_entry(owner, at, text)
  if call('RPUSH', JOURNAL .. owner, digits(at) .. '\t' .. text) == 1 then call('ZADD', JOURNALS, '0', owner) end
end

-- Returns whether there is one.
local function end_journal(owner, kept_until)
  if call('EXISTS', JOURNAL .. owner) == 0 then return false end
  call('ZADD', root .. 'meta:expiring', digits(kept_until), JOURNAL .. owner)
  return true
end
