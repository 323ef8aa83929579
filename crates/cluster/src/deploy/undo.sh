# shellcheck shell=sh disable=SC2154
# Removes what install.sh made. Your own settings stay, and so does a checkpoint.
if [ ! -e "$settings" ]; then
    say "done" "nothing to undo"
    exit
fi
manage stop "$service" || ! manage is-active --quiet "$service" || fail "the service does not stop"

outcome=removed
if [ -n "$(ls -A "$state"/jobs-*/* 2>/dev/null)" ]; then
    outcome="removed, but for a checkpoint in $state that no launch has collected"
else
    rm -rf "$state"
    # A .deb that is installed too needs the user.
    comment=$(getent passwd coord | cut -d: -f5)
    if [ "$scope" = system ] && [ "$comment" = "$account_comment" ] && [ ! -e /usr/bin/coord-worker ]; then
        userdel coord
    fi
fi
rm -f "$settings" "$record"

# Of hosts that share a home folder, the last one removes what they share.
if ! is_deployed; then
    manage disable --quiet "$service" || true
    rm -rf "$builds" || true
    rm -f "$unit" "$config"/worker/ca.pem "$config"/worker/worker.pem "$config"/worker/worker.key
    rmdir "$config/worker" "$config" 2>/dev/null || true
    manage daemon-reload
fi
say "done" "$outcome"
