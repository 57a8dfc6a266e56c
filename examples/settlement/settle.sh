#!/bin/sh
set -eu

# Stands for slow work. The demonstration freezes the first attempt here.
touch "$SCRATCH/working"
until [ "$SOLOCRON_ATTEMPT" -gt 1 ] || [ -e "$SCRATCH/thawed" ]; do sleep 0.1; done

psql "$LEDGER" -XAt -v ON_ERROR_STOP=1 -v day="$SOLOCRON_DATE" \
  -v token="$SOLOCRON_FENCING_TOKEN" -v key="$SOLOCRON_IDEMPOTENCY_KEY" <<'SQL'
SELECT settle(:'day', :'token', :'key');
SQL
