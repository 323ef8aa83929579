# shellcheck shell=sh
# create_account COMMENT: makes the user of the system unit.
# Both the .deb and `coord deploy` include this.
create_account() {
    getent passwd coord >/dev/null && return
    useradd --system --comment "$1" --user-group --home-dir /var/lib/coord --shell /usr/sbin/nologin coord
    # Some systems keep the GPUs' device files to these groups.
    for group in video render; do
        if getent group "$group" >/dev/null; then usermod --append --groups "$group" coord; fi
    done
}
