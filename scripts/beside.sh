#!/usr/bin/env bash
# Usage: beside.sh 'BACKGROUND COMMAND' COMMAND...
# Runs COMMAND, and gives the background command the processor time that it leaves. Prints the background command's
# output at the end, and fails if either has failed.
set -euo pipefail

log=$(mktemp)
# Linux shares the processor among sessions before it looks at `nice`, and every worker under test is a session.
setsid bash -c "{ echo 19 >/proc/self/autogroup; } 2>/dev/null; exec nice -n 19 $1" >"$log" 2>&1 </dev/null &
background=$!
trap 'kill -- "-$background" 2>/dev/null || true; rm "$log"' EXIT
shift

status=0
"$@" || status=$?
wait "$background" || status=$?
cat "$log"
exit "$status"
