#!/bin/sh
# run [ARGUMENT...]   Unpacks the bundle to a temporary folder, and runs it from there.
# run --unpack DIR    Unpacks it to DIR, to keep. DIR holds each binary, and a `run` of its own.
#
# It never changes directory, so relative paths in its arguments are the caller's.

memlane_home=$(dirname -- "$(readlink -f -- "$0")")

unpack() {
    tar -xJf - --no-same-owner -C "$1" <"$memlane_home/files.tar.xz"
}

if [ "${1-}" = --unpack ]; then
    if [ $# -ne 2 ] || [ -n "$(ls -A -- "$2" 2>/dev/null)" ]; then
        echo "error: --unpack takes one folder, which is new or empty" >&2
        exit 2
    fi
    mkdir -p -- "$2" && unpack "$2"
    exit
fi

for memlane_parent in "${TMPDIR:-/tmp}" /var/tmp "$memlane_home" "$PWD"; do
    memlane_dir=$(mktemp -d -- "$memlane_parent/memlane-bundle.XXXXXX" 2>/dev/null) || continue
    # A folder on a noexec mount fails the test of -x.
    if : >"$memlane_dir/run" && chmod +x "$memlane_dir/run" && [ -x "$memlane_dir/run" ] &&
        mkfifo "$memlane_dir/in-use"; then
        # The program takes this process over, with its signals and its exit status. The folder goes
        # once the program and its children have let go of the pipe, however they end.
        (
            trap '' HUP INT QUIT TERM
            { read -r _ <"$memlane_dir/in-use"; rm -rf -- "$memlane_dir"; } &
        )
        exec 9>"$memlane_dir/in-use"
        unpack "$memlane_dir" && exec "$memlane_dir/run" "$@"
        exec 9>&-
    else
        rm -rf -- "$memlane_dir"
    fi
done
echo "error: found no folder to unpack to and run from; set TMPDIR to one" >&2
exit 1
