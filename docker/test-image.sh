#!/usr/bin/env bash
# Builds docker/Dockerfile with no Docker engine, starts its entry point on loopback and runs the demo against it.
# Run it as root on Debian, by `make test-image`. The base image is made from this machine's apt sources.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-.venv/bin/python}
unset "${!TENSORWIRE_@}"

fail() { echo "test-image: $*" >&2; exit 1; }
step() { echo "== $* (${SECONDS} s)"; }

missing=()
for tool in buildah mmdebstrap; do
    command -v "$tool" >/dev/null || missing+=("$tool")
done
((${#missing[@]} == 0)) || fail "not installed: ${missing[*]}; run: apt-get install ${missing[*]}"
"$PYTHON" -c 'import psutil, tensorwire' 2>/dev/null || fail "$PYTHON cannot import Tensorwire; run: make test-image"
((EUID == 0)) || fail "buildah's chroot isolation needs root"

work=$(mktemp -d)
chmod 755 "$work"
runner= server=
clean_up() {
    if [[ $runner ]]; then
        kill -KILL $server "$runner" 2>/dev/null || true
        wait "$runner" 2>/dev/null || true
    fi
    rm -rf --one-file-system "$work"
}
trap clean_up EXIT
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
buildah=(buildah --root "$work/storage" --runroot "$work/run")

step "Making the base image"
suite=$(. /etc/os-release && echo "${VERSION_CODENAME:-}")
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $suite" "Origin: Debian" "Component: main" | sed -n 1p)
[[ $mirror ]] || fail "apt knows no Debian source for '$suite'; run: apt-get update"
base=$("${buildah[@]}" from scratch)
mmdebstrap --quiet --variant=essential --include=libstdc++6,passwd,python3-venv --dpkgopt=force-unsafe-io \
    "$suite" "$("${buildah[@]}" mount "$base")" "deb $mirror $suite main"
version=$("${buildah[@]}" run "$base" -- /usr/bin/python3 -c 'import sys; print(*sys.version_info[:2], sep=".")')
"${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$base"
"${buildah[@]}" commit --quiet --rm --format docker "$base" tensorwire-base >/dev/null

step "Fetching the wheels for Python $version"
"$PYTHON" - >"$work/requirements.txt" <<'END'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
print(*project["build-system"]["requires"], *project["project"]["dependencies"], sep="\n")
END
"$PYTHON" -m pip download --quiet --only-binary :all: --python-version "$version" --dest "$work/wheels" \
    --constraint constraints.txt --requirement "$work/requirements.txt"

step "Building the image"
# The OCI format has no place for a health check.
"${buildah[@]}" build --quiet --format docker --pull-never --file docker/Dockerfile --tag tensorwire \
    --volume "$work/wheels:/wheels:ro" --build-arg BASE=tensorwire-base \
    --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/wheels . >/dev/null
container=$("${buildah[@]}" from --pull-never tensorwire)
words() { "${buildah[@]}" inspect --type image --format "{{range .Docker.Config.$1}}{{println .}}{{end}}" tensorwire; }
mapfile -t entry < <({ words Entrypoint; words Cmd; } | grep .)
mapfile -t health < <(words Healthcheck.Test | grep . | tail -n +2)
((${#health[@]})) || fail "the image has no health check"

step "Starting ${entry[*]}"
token=$("$PYTHON" -c 'import secrets; print(secrets.token_hex())')
"${buildah[@]}" run --env TENSORWIRE_HOST=127.0.0.1 --env TENSORWIRE_PORT=0 --env "TENSORWIRE_TOKEN=$token" \
    "$container" -- "${entry[@]}" </dev/null >"$work/out" 2>"$work/log" &
runner=$!
deadline=$((SECONDS + 60))
until url=$(grep -so 'http://[^ ]*' "$work/out"); do
    kill -0 "$runner" 2>/dev/null && ((SECONDS < deadline)) || fail "the server did not start: $(<"$work/log")"
    sleep 0.2
done
port=${url##*:}
# The first process under buildah's own is the one that an engine would signal.
read -r server uid < <("$PYTHON" - "$runner" <<'END'
import sys, psutil
runner = psutil.Process(int(sys.argv[1]))
first = next(child for child in runner.children(recursive=True) if "buildah" not in child.cmdline()[0])
print(first.pid, first.uids().effective)
END
)
((uid != 0)) || fail "the server runs as root"
inside() { "${buildah[@]}" run --env "TENSORWIRE_PORT=$port" "$container" -- "$@" </dev/null; }
inside "${health[@]}" || fail "the health check fails while the server is up"

step "Running the demo against $url"
TENSORWIRE_URL=$url TENSORWIRE_TOKEN=$token "$PYTHON" examples/demo.py

step "Checking that the image's own host is refused without a token"
# The port is taken, so even a server that failed to refuse could not listen.
if refusal=$(inside "${entry[@]}" 2>&1) || [[ $refusal != *TENSORWIRE_TOKEN* ]]; then
    fail "expected a refusal that names the token, got: $refusal"
fi

step "Stopping it with SIGTERM"
kill -TERM "$server"
deadline=$((SECONDS + 20))
while kill -0 "$runner" 2>/dev/null; do
    ((SECONDS < deadline)) || fail "the server ignored SIGTERM"
    sleep 0.2
done
status=0
wait "$runner" || status=$?
runner=
((status == 0)) || fail "the server exited with $status: $(<"$work/log")"
! inside "${health[@]}" 2>/dev/null || fail "the health check passes with no server"

step "The image works"
