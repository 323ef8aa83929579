# shellcheck shell=sh disable=SC2154
# Becomes a worker for the length of one job. Hosts may share this folder.
umask 077
folder=${XDG_CACHE_HOME:-$HOME/.cache}/coord/ssh
ask program
build=$folder/programs/${answer% *}
mkdir -p "$build"
touch "$build"
fetch program "$build/coord" 700
# Longer than a job lasts: on NFS, removing a program kills those who run it.
find "$folder/programs" -mindepth 1 -maxdepth 1 -mtime +180 -exec rm -rf {} + || true
ask name
say "done"
exec "$build/coord" __worker "$folder/workers/$answer"
