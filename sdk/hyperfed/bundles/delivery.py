"""Defines how a bundle gets into a pod, on which the hub and every agent must agree.

The pod's first init container waits until the folder `workdir` exists in its volume. The agent runs
`RECEIVE` there by `exec`, which unpacks into a folder of its own and then renames that. So the
folder appears whole or not at all, however many transfers break or overlap.

Running pods have `WAIT` and these names in their specs, so later agents must keep to them.
"""

NAME = "hyperfed-workdir"
"""That of the init container, and of the volume. The agent's chart names it too."""
MOUNT_PATH = "/hyperfed"
FOLDER = f"{MOUNT_PATH}/workdir"
DIGEST_VARIABLE = "HYPERFED_BUNDLE"

PENDING = "WorkdirPending"
"""The reason that an agent reports while pods wait for their files."""
UNDELIVERED = "WorkdirUndelivered"
"""The reason if they can't get them there and then. Another cluster or a later attempt may."""
UNSUITED_IMAGE = "WorkdirUnsuitedImage"
"""The reason if their image lacks a program, so that no attempt could get them."""

# As process 1, a shell ignores the signals that it doesn't trap. Some `sleep`s take no fractions.
WAIT = """\
trap 'exit 143' TERM INT QUIT HUP
polls=0 pause=0.05
until [ -d workdir ]; do
  [ $((polls += 1)) -lt 600 ] || pause=0.5
  sleep $pause 2>/dev/null || sleep 1
done
rm -rf part-* 2>/dev/null
exit 0
"""

# The arguments are the digest and a random word. Neither the end of the input nor the exit code of
# `tar` proves that all has come: a broken connection looks like an end, and `tar` accepts an
# archive that stops between two files. So the word must follow the archive. It is sent only when
# asked for, since `head` may read ahead.
RECEIVE = f"""\
[ "${DIGEST_VARIABLE}" = "$1" ] || {{ echo "the pod is for another bundle" >&2; exit 1; }}
[ -d workdir ] && {{ echo delivered; exit; }}
for tool in tar head mkdir mv rm sleep; do
  command -v $tool >/dev/null || {{ echo "lacks $tool"; exit 1; }}
done
part=part-$2
trap 'rm -rf "$part"' EXIT
trap 'exit 1' PIPE HUP TERM
umask 022
mkdir "$part" && mkdir -m 777 "$part/workdir" || exit
if command -v gzip >/dev/null; then z=z; echo gzip; else z=; echo plain; fi
read -r size || exit
{{ head -c "$size" && : >"$part/read"; }} |
  {{ tar -x${{z}}of - -C "$part/workdir" && head -c "$size" >/dev/null; }} || exit
echo unpacked
read -r word && [ "$word" = "$2" ] && [ -e "$part/read" ] || exit
mv "$part/workdir" . || [ -d workdir ] || exit
echo delivered
"""
