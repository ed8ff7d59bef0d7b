#!lua
-- Redis refuses a script without flags whenever it would refuse a write. Returns the lane's id.
--use prelude
return {woken, call('GET', root .. 'meta:id')}
