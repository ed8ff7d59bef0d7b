-- What is known of a few entries besides their content. Under the lane's root:
--   notes:<queue>\t<key>    hash from a letter and a position to a note
--   noted:<queue>           the set of keys that have such a hash
--   cancelled:<queue>       hash from a key to the fence of its batch that has a cancelled task
local PROGRESS, ERROR, UNTRIED, ENDED = 'p', 'e', 'u', 'x'

local function has_notes(queue, key)
  if queue.noted == nil then queue.noted = call('EXISTS', part(queue, 'noted')) == 1 end
  if queue.noted and key.noted == nil then key.noted = call('SISMEMBER', part(queue, 'noted'), key.name) == 1 end
  return key.noted
end

-- An entry begins with its position.
local function note_of(queue, key, letter, entry)
  return has_notes(queue, key) and call('HGET', part(queue, 'notes', key.name), letter .. sub(entry, 1, 8)) or false
end

local function put_note(queue, key, letter, entry, note)
  call('HSET', part(queue, 'notes', key.name), letter .. sub(entry, 1, 8), note)
  call('SADD', part(queue, 'noted'), key.name)
  if not queue.noted then expire_at(part(queue, 'noted'), now + 60 * MINUTE) end
  queue.noted, key.noted = true, true
end

-- Those of one entry, or without one all of the key's.
local function drop_notes(queue, key, entry)
  if not has_notes(queue, key) then return end
  local notes, position = part(queue, 'notes', key.name), entry and sub(entry, 1, 8)
  if entry then
    call('HDEL', notes, PROGRESS .. position, ERROR .. position, UNTRIED .. position, ENDED .. position)
  else
    call('UNLINK', notes)
  end
  if call('EXISTS', notes) == 0 then
    call('SREM', part(queue, 'noted'), key.name)
    call('HDEL', part(queue, 'cancelled'), key.name)
    key.noted = false
  end
end
