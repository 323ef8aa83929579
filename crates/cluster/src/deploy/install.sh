# shellcheck shell=sh disable=SC2154
# Installs or upgrades the service, and restarts it only if something differs.
for taken in "$unit" "$config/worker/worker.key"; do
    if [ -e "$taken" ] && ! is_deployed; then
        fail "$taken was not put there by coord deploy. Stop that worker and move the file away," \
            "or take this host out of the list"
    fi
done

# Each build has a folder of its own: on NFS, replacing a program kills those who run it.
ask program
build=$builds/${answer% *}
program=$build/coord-worker
mkdir -p "$build" "${unit%/*}" "$config"
touch "$build"
fetch program "$program" 755
fetch settings "$settings" 644
fetch unit "$unit" 644

if [ "$scope" = system ]; then
    create_account "$account_comment"
    owner=root:coord folder_mode=750 key_mode=640
else
    owner=$(id -u) folder_mode=700 key_mode=600
fi
mkdir -p "$config/worker"
chmod "$folder_mode" "$config/worker"
for name in ca.pem worker.pem worker.key; do
    fetch "$name" "$config/worker/$name" "$key_mode"
done
chown "$owner" "$config/worker" "$config"/worker/ca.pem "$config"/worker/worker.pem "$config"/worker/worker.key

sums=$(sha256sum "$unit" "$settings" "$config"/worker/*.pem)
if [ ! -e "$record" ]; then
    outcome=installed
elif [ "$(cat "$record")" != "$sums" ]; then
    outcome=updated
elif manage is-active --quiet "$service"; then
    outcome=unchanged
else
    outcome=started
fi

[ "$outcome" = unchanged ] || manage daemon-reload
manage enable --quiet "$service"
if [ "$outcome" != unchanged ]; then
    manage reset-failed "$service" 2>/dev/null || true
    if ! manage restart "$service"; then
        journalctl "--$scope" --unit "$service" --lines 8 --output cat --no-pager >&2 || true
        fail "the service does not start"
    fi
    printf '%s\n' "$sums" >"$record"
    # The three newest builds stay. Their names are checksums.
    # shellcheck disable=SC2012
    ls -t "$builds" | tail -n +4 | while read -r old; do rm -rf "${builds:?}/$old"; done
fi
# Without polkit only root may turn lingering on, and others are refused even when it is on.
if [ "$scope" = user ] && [ ! -e "/var/lib/systemd/linger/$(id -un)" ] &&
    ! loginctl --no-ask-password enable-linger </dev/null 2>/dev/null; then
    outcome="$outcome, but it may end when you log out. Have root run: loginctl enable-linger $(id -un)"
fi
say "done" "$outcome"
