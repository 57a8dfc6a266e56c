-- One atomic batch of conditional changes. It holds no policy: see src/store/mod.rs.
--
-- KEYS[1]  hash of records; the field 'meta' describes the namespace, and lives here so that
--          nothing can evict one without the other
-- KEYS[2]  hash of notes
-- KEYS[3]  sorted set of announced records, by stamp
--
-- A new record is one field: an 8-byte version, and then the body. That is cheapest for a lock,
-- which is mostly deleted next. A rewritten record keeps only its version there, and its body in
-- the field '\255' .. key, since Lua hashes every byte that it reads or joins.
--
-- ARGV[1]  format, seen, epoch, not_before, not_after, announced_after (-1: none), as 8-byte integers,
--          and an 8-byte tag
-- ARGV[2]  for each change, the version that it expects, as an 8-byte integer
-- ARGV[3]  for each change, a byte of flags
-- ARGV[4]  for each body to rewrite, the index of its change from 1, as a 2-byte integer
-- ARGV[5]  the same for each note to write
-- ARGV[6]  the same for each note to delete
-- ARGV[7…] the changes' keys; the bodies of new records; a field and a value for each body to
--          rewrite and each note to write; and a field for each note to delete
--
-- Reply: {header, server, conflicts, announced}
--   header     now, stamp, epoch, kept, accepted, replicated, replicas, as 8-byte integers, and the tag
--   conflicts  index from 0, version and body or '', ...
--   announced  key, version and body, ...

local call, KEYS, ARGV = redis.call, KEYS, ARGV
local sub, find, decimal, unpack, read = string.sub, string.find, string.format, unpack, struct.unpack
local CREATE, REWRITE, DELETE, ANNOUNCE, LINKED = 1, 2, 3, 4, 8
local INTEGERS, ABSENT, BODY = '>i8i8i8i8i8', '\0\0\0\0\0\0\0\0', '\255'

-- `unpack` fails at 8,000 values.
local function call_in_parts(command, key, values, from, to)
  for first = from, to, 4000 do
    call(command, key, unpack(values, first, math.min(first + 3999, to)))
  end
end

-- What starts at ARGV[first], `width` arguments for each of `owners`, less that of `failed` changes.
local function left_of(owners, first, width, failed)
  if not next(failed) then
    return ARGV, first, first + #owners / 2 * width - 1
  end
  local left = {}
  for item = 0, #owners / 2 - 1 do
    for part = 0, failed[read('>I2', owners, item * 2 + 1)] and -1 or width - 1 do
      left[#left + 1] = ARGV[first + item * width + part]
    end
  end
  return left, 1, #left
end

local function with_body(key, record)
  return #record > 8 and record or record .. (call('HGET', KEYS[1], BODY .. key) or '')
end

-- A plain search first: a pattern would be tried at every position.
local function field_of(info, name)
  local _, last = find(info, name, 1, true)
  return last and string.match(info, '^%w*', last + 1) or ''
end

local format, seen, known_epoch, not_before, not_after, announced_after =
  struct.unpack(INTEGERS .. 'i8', ARGV[1])
local time = call('TIME')
local now = time[1] * 1000000 + time[2]

local replication = call('INFO', 'replication')
if field_of(replication, 'role:') ~= 'master' then
  return redis.error_reply('READONLY this server is a replica')
end
local replicas = tonumber(field_of(replication, 'connected_slaves:')) or 0
-- The first changes with every restart, the second with every promotion.
local run_id = field_of(call('INFO', 'server'), 'run_id:')
local server = run_id .. field_of(replication, 'master_replid2:')

local stamp, epoch, kept, replicated, last_server = 0, 0, 0, 0, nil
local meta = call('HGET', KEYS[1], 'meta')
if meta then
  local stored_format = struct.unpack('>i8', meta)
  if stored_format > format then
    return redis.error_reply('FORMAT ' .. stored_format)
  end
  stamp, epoch, kept, replicated = struct.unpack('>i8i8i8i8', meta, 9)
  last_server = sub(meta, 41)
  -- Redis clears the second when it makes or frees its replication backlog.
  if server == run_id .. string.rep('0', 40) and sub(last_server, 1, #run_id) == run_id then
    server = last_server
  end
end

local forgot = server ~= last_server or stamp < seen or epoch < known_epoch
local next_stamp = math.max(now, stamp + 1, seen + 1)
if forgot then
  epoch, kept = next_stamp, stamp
end
local accepted = epoch == known_epoch and not_before <= now and now <= not_after

local conflicts, failed, puts, deletes, retractions, announces = {}, {}, {}, {}, {}, {}
local changes = accepted and #ARGV[3] or 0
local argument = changes + 7
if changes > 0 then
  local records = call('HMGET', KEYS[1], unpack(ARGV, 7, changes + 6))
  local expected = {read(string.rep('c8', changes), ARGV[2])}
  local flags = {string.byte(ARGV[3], 1, changes)}
  for index = 1, changes do
    local record = records[index] or ABSENT
    if record ~= expected[index] and sub(record, 1, 8) ~= expected[index] then
      local count = #conflicts
      conflicts[count + 1], failed[index] = index - 1, true
      conflicts[count + 2] = records[index] and with_body(ARGV[index + 6], record) or ''
    end
  end
  if #conflicts > 0 then
    -- A failure spreads along links, in both directions.
    for index = 1, changes - 1 do
      failed[index + 1] = failed[index + 1] or (flags[index] >= LINKED and failed[index])
    end
    for index = changes - 1, 1, -1 do
      failed[index] = failed[index] or (flags[index] >= LINKED and failed[index + 1])
    end
  end
  local version, count, deleted = struct.pack('>i8', next_stamp), 0, 0
  for index = 1, changes do
    local key, write, value = ARGV[index + 6], flags[index] % ANNOUNCE, version
    local is_announced = flags[index] % LINKED >= ANNOUNCE
    if write == CREATE then
      value, argument = version .. ARGV[argument], argument + 1
    end
    if write == DELETE and records[index] and not failed[index] then
      deleted = deleted + 1
      deletes[deleted] = key
      if #records[index] == 8 then
        deleted = deleted + 1
        deletes[deleted] = BODY .. key
      end
      if is_announced then
        retractions[#retractions + 1] = key
      end
    elseif (write == CREATE or write == REWRITE) and not failed[index] then
      puts[count + 1], puts[count + 2], count = key, value, count + 2
      if is_announced then
        announces[#announces + 1] = decimal('%d', next_stamp)
        announces[#announces + 1] = key
      end
    end
  end
end
local notes, first_note, last_note = left_of(ARGV[5], argument + #ARGV[4], 2, failed)
local erased, first_erased, last_erased = left_of(ARGV[6], argument + #ARGV[4] + #ARGV[5], 1, failed)

local writes = accepted and (#puts + #deletes > 0 or first_note <= last_note or first_erased <= last_erased)
if forgot or writes or (replicas > 0 and replicated == 0) then
  stamp, replicated = next_stamp, math.max(replicated, math.min(replicas, 1))
  -- Only a script's first write can be refused for lack of memory, so this one decides for all.
  call('HSET', KEYS[1], 'meta', struct.pack(INTEGERS, format, stamp, epoch, kept, replicated) .. server)
  if forgot then
    -- While a cluster slot moves, a script runs only where all of its keys exist.
    call('HSET', KEYS[2], 'meta', '')
    call('ZADD', KEYS[3], '0', 'meta')
  end
end
if writes then
  call_in_parts('HSET', KEYS[1], puts, 1, #puts)
  call_in_parts('HSET', KEYS[1], left_of(ARGV[4], argument, 2, failed))
  call_in_parts('HDEL', KEYS[1], deletes, 1, #deletes)
  call_in_parts('ZREM', KEYS[3], retractions, 1, #retractions)
  call_in_parts('ZADD', KEYS[3], announces, 1, #announces)
  call_in_parts('HSET', KEYS[2], notes, first_note, last_note)
  call_in_parts('HDEL', KEYS[2], erased, first_erased, last_erased)
end

local announced = {}
if accepted and announced_after >= 0 then
  for _, key in ipairs(call('ZRANGEBYSCORE', KEYS[3], decimal('(%d', announced_after), '+inf')) do
    local record = call('HGET', KEYS[1], key)
    if record then
      announced[#announced + 1] = key
      announced[#announced + 1] = with_body(key, record)
    end
  end
end

local header = struct.pack(INTEGERS .. 'i8i8', now, stamp, epoch, kept, accepted and 1 or 0, replicated, replicas)
return {header .. sub(ARGV[1], 49), server, conflicts, announced}
