# shellcheck shell=sh disable=SC2154
# Installs or upgrades the service, and restarts it only if something differs.
mkdir -p "${program%/*}" "${unit%/*}" "$config"
fetch program "$program" 755
fetch settings "$settings" 644
fetch unit "$unit" 644
[ -e "$config/worker.env" ] || fetch example "$config/worker.env" 644

if [ "$scope" = system ]; then
    create_account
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

sums=$(sha256sum "$program" "$unit" "$settings" "$config"/worker/*.pem)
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
fi
if [ "$scope" = user ] && ! loginctl --no-ask-password enable-linger </dev/null 2>/dev/null; then
    outcome="$outcome, but it may end when you log out. Have root run: loginctl enable-linger $(id -un)"
fi
say "done" "$outcome"
