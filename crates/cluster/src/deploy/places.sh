# shellcheck shell=sh disable=SC2034,SC2154
# Where the service's files are, which the units must agree with.
PATH=$PATH:/usr/sbin:/sbin
umask 022
service=coord-worker.service
ask scope
scope=$answer
if [ "$scope" = system ]; then
    builds=/usr/local/lib/coord
    unit=/etc/systemd/system/$service
    config=/etc/coord
    settings=$config/deploy.env
    state=/var/lib/coord
else
    # Hosts may share a home folder.
    builds=$HOME/.local/lib/coord
    unit=$HOME/.config/systemd/user/$service
    config=$HOME/.config/coord
    settings=$config/deploy-$(uname -n).env
    state=$HOME/.local/state/coord/$(uname -n)
fi
# The checksums of the files that the service was last started with.
record=${settings%.env}.sha256
account_comment="made by coord deploy"

# Whether this host, or one that shares the folder, is ours.
is_deployed() { ls "$config"/deploy*.env >/dev/null 2>&1; }

manage() { systemctl "--$scope" "$@" </dev/null; }

command -v systemctl >/dev/null || fail "there is no systemd. Start workers with coord launch --ssh"
