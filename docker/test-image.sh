#!/usr/bin/env bash
# Validates compose.yaml, then builds and runs the images of its profiles (those named, or all) with no Docker engine.
# Run it as root on Debian, by `make test-image`. The base image is made from this machine's apt sources.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-.venv/bin/python}
unset "${!TENSORWIRE_@}"
(($#)) || set -- cpu cluster gpu

fail() { echo "test-image: $*" >&2; exit 1; }
step() { echo "== $* (${SECONDS} s)"; }

missing=()
for tool in buildah docker-compose mmdebstrap; do
    command -v "$tool" >/dev/null || missing+=("$tool")
done
((${#missing[@]} == 0)) || fail "not installed: ${missing[*]}; run: apt-get install ${missing[*]}"
"$PYTHON" -c 'import psutil, tensorwire, yaml' 2>/dev/null || fail "$PYTHON cannot import Tensorwire; run: make test-image"
((EUID == 0)) || fail "buildah's chroot isolation needs root"

work=$(mktemp -d)
chmod 755 "$work"
trap 'rm -rf --one-file-system "$work"' EXIT
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
buildah=(buildah --root "$work/storage" --runroot "$work/run")

step "Validating the compose file"
touch "$work/env" # in place of docker/.env
for profile in cpu cluster gpu; do
    docker-compose --file docker/compose.yaml --env-file "$work/env" --profile "$profile" config >"$work/$profile.yaml"
done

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

for profile; do
    [[ -f $work/$profile.yaml ]] || fail "the profiles are cpu, cluster and gpu, not $profile"
    extras=$("$PYTHON" -c 'import sys, yaml
print(yaml.safe_load(sys.stdin)["services"][sys.argv[1]]["build"]["args"].get("EXTRAS", ""))' "$profile" <"$work/$profile.yaml")

    step "$profile: fetching the wheels for Python $version"
    "$PYTHON" docker/requirements.py "$work" "$extras"
    "$PYTHON" -m pip download --quiet --only-binary :all: --python-version "$version" --dest "$work/wheels" \
        --requirement "$work/build.txt" --requirement "$work/run.txt"

    step "$profile: building the image"
    # The OCI format has no place for a health check.
    "${buildah[@]}" build --quiet --format docker --pull-never --file docker/Dockerfile --tag "$profile" \
        --volume "$work/wheels:/wheels:ro" --build-arg BASE=tensorwire-base --build-arg "EXTRAS=$extras" \
        --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/wheels . >/dev/null

    step "$profile: running it"
    "$PYTHON" docker/check_image.py "$profile" "$work" "${buildah[@]}"
    "${buildah[@]}" rm --all >/dev/null
    "${buildah[@]}" rmi "$profile" >/dev/null
done
step "Passed: $*"
