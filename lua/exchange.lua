-- One atomic batch of conditional changes. It holds no policy: see src/store/mod.rs.
--
-- KEYS[1]  hash of records, each an 8-byte version and then the body; the field 'meta' describes
--          the namespace, and lives here so that nothing can evict one without the other
-- KEYS[2]  hash of notes
-- KEYS[3]  sorted set of announced records, by stamp
--
-- ARGV[1]  format, seen, epoch, not_before, not_after, announced_after (-1: none), as 8-byte integers,
--          and an 8-byte tag
-- ARGV[2]  for each change, the version that it expects, as an 8-byte integer
-- ARGV[3]  for each change, a byte of flags
-- ARGV[4]  for each note to write, the index of its change from 1, as a 2-byte integer
-- ARGV[5]  the same for each note to delete
-- ARGV[6…] the changes' keys; their bodies; a key and a body for each note to write; and a key
--          for each note to delete
--
-- Reply: {header, server, conflicts, announced}
--   header     now, stamp, epoch, kept, accepted, replicated, replicas, as 8-byte integers, and the tag
--   conflicts  index from 0, record or '', ...
--   announced  key, record, ...

local call, KEYS, ARGV = redis.call, KEYS, ARGV
local sub, decimal, unpack, read = string.sub, string.format, unpack, struct.unpack
local PUT, DELETE, ANNOUNCE, LINKED = 1, 2, 4, 8
local INTEGERS = '>i8i8i8i8i8'

-- `unpack` fails at 8,000 values.
local function call_in_parts(command, key, values, from, to)
  for first = from, to, 4000 do
    call(command, key, unpack(values, first, math.min(first + 3999, to)))
  end
end

-- The notes that start at ARGV[first], each `width` arguments long, less those of `failed` changes.
local function notes_left(owners, first, width, failed)
  if not next(failed) then
    return ARGV, first, first + #owners / 2 * width - 1
  end
  local left = {}
  for note = 0, #owners / 2 - 1 do
    for part = 0, failed[read('>I2', owners, note * 2 + 1)] and -1 or width - 1 do
      left[#left + 1] = ARGV[first + note * width + part]
    end
  end
  return left, 1, #left
end

local format, seen, known_epoch, not_before, not_after, announced_after =
  struct.unpack(INTEGERS .. 'i8', ARGV[1])
local time = call('TIME')
local now = time[1] * 1000000 + time[2]

local replication = call('INFO', 'replication')
if not string.find(replication, 'role:master', 1, true) then
  return redis.error_reply('READONLY this server is a replica')
end
local replicas = tonumber(string.match(replication, 'connected_slaves:(%d+)')) or 0
-- The first changes with every restart, the second with every promotion.
local run_id = string.match(call('INFO', 'server'), 'run_id:(%w+)') or ''
local server = run_id .. (string.match(replication, 'master_replid2:(%w+)') or '')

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

local conflicts, failed, puts, deletes, announces = {}, {}, {}, {}, {}
local notes, first_note, last_note, erased, first_erased, last_erased = {}, 1, 0, {}, 1, 0
local changes = accepted and #ARGV[3] or 0
if changes > 0 then
  local records = call('HMGET', KEYS[1], unpack(ARGV, 6, changes + 5))
  local expected = {read('>' .. string.rep('i8', changes), ARGV[2])}
  local flags = {string.byte(ARGV[3], 1, changes)}
  for index = 1, changes do
    local record = records[index]
    if (record and read('>i8', record) or 0) ~= expected[index] then
      local count = #conflicts
      conflicts[count + 1], conflicts[count + 2], failed[index] = index - 1, record or '', true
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
  local version, score, count = struct.pack('>i8', next_stamp), decimal('%d', next_stamp), 0
  for index = 1, changes do
    local write = not failed[index] and flags[index] % LINKED
    if write == PUT or write == PUT + ANNOUNCE then
      puts[count + 1], puts[count + 2] = ARGV[index + 5], version .. ARGV[index + 5 + changes]
      count = count + 2
      if write ~= PUT then
        announces[#announces + 1] = score
        announces[#announces + 1] = ARGV[index + 5]
      end
    elseif write == DELETE or write == DELETE + ANNOUNCE then
      deletes[#deletes + 1] = ARGV[index + 5]
    end
  end
  notes, first_note, last_note = notes_left(ARGV[4], changes * 2 + 6, 2, failed)
  erased, first_erased, last_erased = notes_left(ARGV[5], changes * 2 + 6 + #ARGV[4], 1, failed)
end

local writes = #puts + #deletes > 0 or first_note <= last_note or first_erased <= last_erased
if forgot or writes or (replicas > 0 and replicated == 0) then
  stamp, replicated = next_stamp, math.max(replicated, math.min(replicas, 1))
  -- Only a script's first write can be refused for lack of memory, so this one decides for all.
  call('HSET', KEYS[1], 'meta', struct.pack(INTEGERS, format, stamp, epoch, kept, replicated) .. server)
  if forgot then
    -- While a cluster slot moves, a script runs only where all of its keys exist.
    call('HSET', KEYS[2], 'meta', '')
    call('ZADD', KEYS[3], '0', 'meta')
  end
  call_in_parts('HSET', KEYS[1], puts, 1, #puts)
  call_in_parts('HDEL', KEYS[1], deletes, 1, #deletes)
  call_in_parts('ZREM', KEYS[3], deletes, 1, #deletes)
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
      announced[#announced + 1] = record
    end
  end
end

local header = struct.pack(INTEGERS .. 'i8i8', now, stamp, epoch, kept, accepted and 1 or 0, replicated, replicas)
return {header .. sub(ARGV[1], 49), server, conflicts, announced}
