#!/usr/bin/env bash
# A job that writes to the ledger what it does: work.sh BEATS [stubborn | fail].
# A beat is 50 ms. A stubborn job ignores SIGTERM.
note() {
  echo "$1 ${EPOCHREALTIME/[.,]/} $SOLOCRON_JOB $SOLOCRON_TICK $SOLOCRON_ATTEMPT" \
    "$SOLOCRON_FENCING_TOKEN $SOLOCRON_NODE $SOLOCRON_IDEMPOTENCY_KEY" >>ledger
}
if [[ ${2-} == stubborn ]]; then trap '' TERM; fi
note start
for ((beat = 0; beat < $1; beat++)); do
  sleep 0.05
  note beat
done
if [[ ${2-} == fail ]]; then
  note fail
  exit 3
fi
note succeed
