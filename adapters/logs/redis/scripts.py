"""What runs inside Redis: one script for each call that must be atomic.

KEYS[1] is the log's prefix. Redis does not roll a script back, so each checks all that can refuse
an append before it writes. Numbers that may pass 2**53 are only ever handled as text.

At `maxmemory`, Redis refuses a script only if its first write could take more memory. So whatever
frees space begins with a deletion.

A head's position is stored behind an `@`. Processes of format 1 expect a bare number, so they can
neither load such a thread nor append to it.
"""

_COMMON = """
local p, cursor = KEYS[1], 0
local function take() cursor = cursor + 1 return ARGV[cursor] end
local function take_list()
  local items = {}
  for i = 1, tonumber(take()) do items[i] = take() end
  return items
end
local function position_of(stored) return stored and tonumber(stored:match('%d+')) or 0 end
local function grow(part, bytes)
  if bytes ~= 0 then redis.call('HINCRBY', p .. 'sizes', part, string.format('%d', bytes)) end
end
local function drop_snapshot(id)
  local size = redis.call('HSTRLEN', p .. 'head:' .. id, 'snapshot')
  redis.call('HDEL', p .. 'head:' .. id, 'snapshot', 'snapshot_at')
  grow('snapshots', -size)
end
local function write_records(written, deleted)
  for _, key in ipairs(deleted) do
    local size = redis.call('HSTRLEN', p .. 'records', key)
    redis.call('HDEL', p .. 'records', key)
    redis.call('ZREM', p .. 'record_keys', key)
    grow('records', -size)
  end
  for i = 1, #written, 2 do
    local key, value = written[i], written[i + 1]
    redis.call('ZADD', p .. 'record_keys', 0, key)
    grow('records', #value - redis.call('HSTRLEN', p .. 'records', key))
    redis.call('HSET', p .. 'records', key, value)
  end
end
local function head(id)
  return {id, unpack(redis.call('HMGET', p .. 'head:' .. id,
    'position', 'hash', 'status', 'graph', 'since', 'owner', 'wake_at'))}
end
local function commits(id, after, limit)
  local key, found = p .. 'commits:' .. id, {}
  local last = position_of(redis.call('HGET', p .. 'head:' .. id, 'position'))
  -- An erasure takes commits from the front, so those that remain end at the head without a gap.
  after = math.max(after, last - redis.call('HLEN', key))
  for position = after + 1, math.min(last, after + limit) do
    found[#found + 1] = {position, redis.call('HGET', key, position)}
  end
  return found
end
"""

APPEND = (
    _COMMON
    + """
local function erase(id)
  local key = p .. 'commits:' .. id
  for _, position in ipairs(redis.call('HKEYS', key)) do
    redis.call('ZREM', p .. 'feed', position .. ':' .. id)
    grow('commits', -redis.call('HSTRLEN', key, position))
  end
  for _, label in ipairs(redis.call('SMEMBERS', p .. 'labels:' .. id)) do
    redis.call('SREM', p .. 'labelled:' .. label, id)
  end
  redis.call('UNLINK', key, p .. 'labels:' .. id)
  drop_snapshot(id)
end

local function index(id, by, status, graph, since, wake_at)
  local function mark(key, order)
    if by > 0 then redis.call('ZADD', p .. key, 0, order .. id)
    else redis.call('ZREM', p .. key, order .. id) end
  end
  mark('status:' .. status, since)
  mark('status:' .. status .. ':' .. graph, since)
  if wake_at ~= '' then mark('due:' .. graph, wake_at) end
  redis.call('HINCRBY', p .. 'counts', status, by)
end

local function reindex(id, status, graph, since, owner, wake_at)
  local key = p .. 'head:' .. id
  local old = redis.call('HMGET', key, 'status', 'graph', 'since', 'wake_at')
  if old[1] then index(id, -1, unpack(old)) end
  index(id, 1, status, graph, since, wake_at)
  redis.call('HSET', key, 'status', status, 'graph', graph, 'since', since, 'owner', owner,
    'wake_at', wake_at)
  if wake_at ~= '' then redis.call('XADD', p .. 'wakes', 'MAXLEN', 1, '*', 'wake', 1) end
end

local function append()
  local id, expected, expected_hash = take(), take(), take()
  local position, hash, flags = take(), take(), take()
  local commit = flags:find('c') and take()
  local snapshot = flags:find('s') and take()
  local row = flags:find('i') and take_list()
  local labels, claims, releases = {}, {}, {}
  if flags:find('n') then labels, claims, releases = take_list(), take_list(), take_list() end
  local written, deleted
  if flags:find('r') then written, deleted = take_list(), take_list() end

  local key = p .. 'head:' .. id
  local old = redis.call('HMGET', key, 'position', 'hash')
  if position_of(old[1]) ~= tonumber(expected) then return 1 end
  if old[2] and expected_hash ~= '' and old[2] ~= expected_hash then return 1 end
  for _, claim in ipairs(claims) do
    if (redis.call('HGET', p .. 'claims', claim) or id) ~= id then return 2 end
  end

  if flags:find('e') then erase(id) end
  redis.call('HSET', key, 'position', '@' .. position, 'hash', hash)
  if commit then
    redis.call('HSET', p .. 'commits:' .. id, position, commit)
    redis.call('ZADD', p .. 'feed', redis.call('INCR', p .. 'cursor'), position .. ':' .. id)
    grow('commits', #commit)
  end
  if snapshot then
    drop_snapshot(id)
    redis.call('HSET', key, 'snapshot', snapshot, 'snapshot_at', position)
    grow('snapshots', #snapshot)
  end
  if row then reindex(id, unpack(row)) end
  for _, label in ipairs(labels) do
    redis.call('SADD', p .. 'labelled:' .. label, id)
    redis.call('SADD', p .. 'labels:' .. id, label)
  end
  for _, claim in ipairs(claims) do redis.call('HSET', p .. 'claims', claim, id) end
  for _, claim in ipairs(releases) do
    if redis.call('HGET', p .. 'claims', claim) == id then redis.call('HDEL', p .. 'claims', claim) end
  end
  if written then write_records(written, deleted) end
  return 0
end

local outcomes = {}
while cursor < #ARGV do outcomes[#outcomes + 1] = append() end
return outcomes
"""
)

MIGRATE_HEADS = """
for _, id in ipairs(ARGV) do
  local key = KEYS[1] .. 'head:' .. id
  local position = redis.call('HGET', key, 'position')
  if position and position:sub(1, 1) ~= '@' then redis.call('HSET', key, 'position', '@' .. position) end
end
"""

TAIL = (
    _COMMON
    + """
local id = take()
local snapshot = redis.call('HMGET', p .. 'head:' .. id, 'snapshot', 'snapshot_at')
return {snapshot[1], commits(id, tonumber(snapshot[2] or 0), math.huge)}
"""
)

READ = _COMMON + "return commits(take(), tonumber(take()), tonumber(take()))"

FEED = (
    _COMMON
    + """
local found = {}
local page = redis.call('ZRANGEBYSCORE', p .. 'feed', '(' .. take(), '+inf', 'WITHSCORES', 'LIMIT', 0, take())
for i = 1, #page, 2 do
  local position, id = page[i]:match('^(%d+):(.*)$')
  found[#found + 1] = {page[i + 1], id, position, redis.call('HGET', p .. 'commits:' .. id, position)}
end
return found
"""
)

HEAD = _COMMON + "return head(take())"

HEADS_OF = (
    _COMMON + "local found = {} for i = 1, tonumber(take()) do found[i] = head(take()) end return found"
)

HEADS = (
    _COMMON
    + """
local found = {}
for i, member in ipairs(redis.call(take(), p .. take(), take(), take(), 'LIMIT', 0, take())) do
  found[i] = head(member:sub(17))
end
return found
"""
)

DROP_SNAPSHOT = _COMMON + "drop_snapshot(take())"

BEAT = (
    _COMMON
    + """
local key, micros, time = p .. 'lease:' .. take(), tonumber(take()), redis.call('TIME')
redis.call('SET', key, string.format('%d', time[1] * 1e6 + time[2] + micros),
  'PX', string.format('%d', micros / 1000 + 1000))
"""
)

LEASE = _COMMON + "return {redis.call('GET', p .. 'lease:' .. take()), unpack(redis.call('TIME'))}"

PUT_RECORDS = _COMMON + "write_records(take_list(), take_list())"

SCAN_RECORDS = (
    _COMMON
    + """
local found = {}
for i, key in ipairs(redis.call('ZRANGEBYLEX', p .. 'record_keys', take(), take(), 'LIMIT', 0, take())) do
  found[i] = {key, redis.call('HGET', p .. 'records', key)}
end
return found
"""
)

SCAN_KEYS = (
    _COMMON
    + """
local pages = {}
for i = 1, tonumber(take()) do
  pages[i] = redis.call('ZRANGEBYLEX', p .. 'record_keys', take(), take(), 'LIMIT', 0, take())
end
return pages
"""
)
