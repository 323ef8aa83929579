# shellcheck shell=sh disable=SC2034,SC2154
# Where the service's files are, which the units in deploy/ must agree with.
PATH=$PATH:/usr/sbin:/sbin
umask 022
service=coord-worker.service
ask scope
scope=$answer
if [ "$scope" = system ]; then
    program=/usr/local/bin/coord-worker
    unit=/etc/systemd/system/$service
    config=/etc/coord
    settings=$config/deploy.env
    state=/var/lib/coord
else
    # Hosts may share a home folder.
    program=$HOME/.local/bin/coord-worker
    unit=$HOME/.config/systemd/user/$service
    config=$HOME/.config/coord
    settings=$config/deploy-$(uname -n).env
    state=$HOME/.local/state/coord/$(uname -n)
fi
# The checksums of the files that the service was last started with.
record=${settings%.env}.sha256

manage() { systemctl "--$scope" "$@" </dev/null; }

command -v systemctl >/dev/null || fail "there is no systemd. Start workers with coord launch --ssh"
