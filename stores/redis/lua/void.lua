#!lua flags=allow-oom
-- Makes void the calls whose sender has given up on them, in case they are still on their way.
-- Arguments: the key of each, which the prelude looks for. TCP gives up well within its hour.
--use prelude
for i = 4, #ARGV do
  call('SET', ARGV[i], '')
  expire_at(ARGV[i], now + 3600000000)
end
return {woken, 0}
