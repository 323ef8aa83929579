# shellcheck shell=sh disable=SC2154
# Becomes a worker for the length of one job. Hosts may share this folder.
umask 077
folder=${XDG_CACHE_HOME:-$HOME/.cache}/coord/ssh
ask program
build=$folder/programs/${answer% *}
mkdir -p "$build"
touch "$build"
fetch program "$build/coord" 700
ask name
# On NFS, removing a program kills those who run it. So each worker notes its build, and the note
# outlasts any job. Beyond those builds, the three newest stay. Their names are checksums.
mkdir -p "$folder/workers" "$folder/in-use"
printf '%s\n' "${build##*/}" >"$folder/in-use/$answer"
find "$folder/in-use" -type f -mtime +180 -delete || true
# shellcheck disable=SC2012
ls -t "$folder/programs" | tail -n +4 | while read -r old; do
    grep -qsx "$old" "$folder"/in-use/* || rm -rf "${folder:?}/programs/$old" || true
done
# Only a worker that was killed leaves its cache. One that lives would fetch its blocks again.
find "$folder/workers" -mindepth 2 -maxdepth 2 -name block-cache -mtime +7 -exec rm -rf {} + || true
chmod 700 "$folder"
say "done"
exec "$build/coord" __worker "$folder/workers/$answer"
