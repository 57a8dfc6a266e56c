-- One atomic batch of conditional changes. It holds no policy: see src/store/mod.rs.
--
-- KEYS[1]  hash of records, each an 8-byte version and then the body; the field 'meta' describes
--          the namespace, and lives here so that nothing can evict one without the other
-- KEYS[2]  hash of notes
-- KEYS[3]  sorted set of announced records, by stamp
--
-- ARGV[1]  format, seen, epoch, not_before, not_after, announced_after (-1: none), as 8-byte integers,
--          and an 8-byte tag
-- ARGV[2]  10 bytes for each change: the expected version, flags, and the number of its notes
-- ARGV[3…] the changes' record keys; then, for each in turn, its body if it puts one, and a key
--          and a body for each of its notes, where an empty body deletes
--
-- Reply: {header, server, conflicts, announced}
--   header     now, stamp, epoch, kept, accepted, replicated, replicas, as 8-byte integers, and the tag
--   conflicts  index from 0, record or '', ...
--   announced  key, record, ...

local call, KEYS, ARGV = redis.call, KEYS, ARGV
local sub, byte, decimal, unpack = string.sub, string.byte, string.format, unpack
local PUT, DELETE, ANNOUNCE, LINKED = 1, 2, 4, 8
local ABSENT = '\0\0\0\0\0\0\0\0'
local INTEGERS = '>i8i8i8i8i8'

-- `unpack` fails at 8,000 values.
local function call_in_parts(command, key, values, count)
  for first = 1, count, 4000 do
    call(command, key, unpack(values, first, math.min(first + 3999, count)))
  end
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
local server = (string.match(call('INFO', 'server'), 'run_id:(%w+)') or '')
  .. (string.match(replication, 'master_replid2:(%w+)') or '')

local stamp, epoch, kept, replicated, last_server = 0, 0, 0, 0, nil
local meta = call('HGET', KEYS[1], 'meta')
if meta then
  local stored_format = struct.unpack('>i8', meta)
  if stored_format > format then
    return redis.error_reply('FORMAT ' .. stored_format)
  end
  stamp, epoch, kept, replicated = struct.unpack('>i8i8i8i8', meta, 9)
  last_server = sub(meta, 41)
end

local forgot = server ~= last_server or stamp < seen or epoch < known_epoch
local next_stamp = math.max(now, stamp + 1, seen + 1)
if forgot then
  epoch, kept = next_stamp, stamp
end
local accepted = epoch == known_epoch and not_before <= now and now <= not_after

local conflicts, puts, deletes, announces, notes, erased = {}, {}, {}, {}, {}, {}
local conflicts_n, puts_n, deletes_n, announces_n, notes_n, erased_n = 0, 0, 0, 0, 0, 0
local terms = ARGV[2]
local changes = accepted and #terms / 10 or 0
if changes > 0 then
  local records = call('HMGET', KEYS[1], unpack(ARGV, 3, changes + 2))
  local version, score = struct.pack('>i8', next_stamp), decimal('%d', next_stamp)
  local argument, group_start, group_holds = changes + 3, 1, true
  for index = 1, changes do
    local record, at = records[index], index * 10
    if (record and sub(record, 1, 8) or ABSENT) ~= sub(terms, at - 9, at - 2) then
      conflicts[conflicts_n + 1], conflicts[conflicts_n + 2] = index - 1, record or ''
      conflicts_n, group_holds = conflicts_n + 2, false
    end
    if byte(terms, at - 1) < LINKED then
      for member = group_start, index do
        local flags, note_count = byte(terms, member * 10 - 1, member * 10)
        local write = flags % ANNOUNCE
        if group_holds then
          local key = ARGV[member + 2]
          if write == PUT then
            puts[puts_n + 1], puts[puts_n + 2] = key, version .. ARGV[argument]
            puts_n = puts_n + 2
            if flags % LINKED >= ANNOUNCE then
              announces[announces_n + 1], announces[announces_n + 2] = score, key
              announces_n = announces_n + 2
            end
          elseif write == DELETE then
            deletes_n = deletes_n + 1
            deletes[deletes_n] = key
          end
        end
        if write == PUT then
          argument = argument + 1
        end
        for _ = 1, group_holds and note_count or 0 do
          if ARGV[argument + 1] == '' then
            erased_n = erased_n + 1
            erased[erased_n] = ARGV[argument]
          else
            notes[notes_n + 1], notes[notes_n + 2] = ARGV[argument], ARGV[argument + 1]
            notes_n = notes_n + 2
          end
          argument = argument + 2
        end
        if not group_holds then
          argument = argument + note_count * 2
        end
      end
      group_start, group_holds = index + 1, true
    end
  end
end

if forgot or puts_n + deletes_n + notes_n + erased_n > 0 or (replicas > 0 and replicated == 0) then
  stamp, replicated = next_stamp, math.max(replicated, math.min(replicas, 1))
  -- Only a script's first write can be refused for lack of memory, so this one decides for all.
  call('HSET', KEYS[1], 'meta', struct.pack(INTEGERS, format, stamp, epoch, kept, replicated) .. server)
  if forgot then
    -- While a cluster slot moves, a script runs only where all of its keys exist.
    call('HSET', KEYS[2], 'meta', '')
    call('ZADD', KEYS[3], '0', 'meta')
  end
  call_in_parts('HSET', KEYS[1], puts, puts_n)
  call_in_parts('HDEL', KEYS[1], deletes, deletes_n)
  call_in_parts('ZREM', KEYS[3], deletes, deletes_n)
  call_in_parts('ZADD', KEYS[3], announces, announces_n)
  call_in_parts('HSET', KEYS[2], notes, notes_n)
  call_in_parts('HDEL', KEYS[2], erased, erased_n)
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
