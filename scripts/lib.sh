# shellcheck shell=bash
# What the other scripts share: installing what is missing, and a Docker daemon for tests.

set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=$ROOT/.cache
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
PATH=$CACHE/node/bin:$PATH:$CACHE/deny/bin:/usr/sbin:/sbin
# Short, because the daemon's socket paths lie below it.
DOCKER_DIR=/var/lib/acpgate-test-docker

say() { echo "==> $*" >&2; }
die() { echo "error: $*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

# at_exit COMMAND: runs it when the script ends, before those that were given earlier.
at_exit() {
    AT_EXIT="{ $1; } || true; ${AT_EXIT-}"
    trap 'eval "$AT_EXIT"' EXIT
}

# install_for COMMAND:PACKAGE...: installs the Debian package of each command that is missing.
install_for() {
    local pair packages=() as_root=()
    for pair in "$@"; do has "${pair%%:*}" || packages+=("${pair#*:}"); done
    ((${#packages[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    if ! has apt-get || ! has "${as_root[0]:-apt-get}"; then
        say "Please install: ${packages[*]}"
        return 1
    fi
    say "Installing with ${as_root[*]:+sudo }apt-get: ${packages[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update >&2 && "${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null
}

install_build_tools() {
    has cargo || die "Rust is needed: https://rustup.rs"
    install_for cc:gcc c++:g++ make:make cmake:cmake || die "the build needs these tools"
}

# Node 22 from conda-forge, in the cache folder.
install_own_node() {
    [[ -x $CACHE/node/bin/node ]] && return
    has micromamba || { say "Please install Node 22, or micromamba to fetch it"; return 1; }
    say "Installing Node 22 from conda-forge into $CACHE/node"
    micromamba create -q -y -p "$CACHE/node" -c conda-forge nodejs=22 >&2
}

install_node() {
    has node && node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' && return
    install_own_node
}

# The outside clients, the mock model and the linters, at the versions that tests/interop pins.
install_interop() {
    local from=$ROOT/tests/interop
    install_node && install_for python3:python3 || return
    if ! cmp -s "$from/package-lock.json" "$from/node_modules/.installed"; then
        say "Installing the npm packages of tests/interop"
        npm ci --prefix "$from" --ignore-scripts --loglevel=error >&2 || return
        cp "$from/package-lock.json" "$from/node_modules/.installed"
    fi
    if ! cmp -s "$from/requirements.txt" "$CACHE/python/installed"; then
        say "Installing the Python packages of tests/interop into $CACHE/python"
        python3 -c 'import ensurepip' 2>/dev/null || install_for no-ensurepip:python3-venv || return
        python3 -m venv "$CACHE/python" && "$CACHE/python/bin/pip" install -q -r "$from/requirements.txt" >&2 || return
        cp "$from/requirements.txt" "$CACHE/python/installed"
    fi
}

install_cargo_deny() {
    has cargo-deny && return
    say "Installing cargo-deny into $CACHE/deny"
    if has micromamba; then
        micromamba create -q -y -p "$CACHE/deny" -c conda-forge cargo-deny >&2
    else
        cargo install --locked --root "$CACHE/deny" cargo-deny
    fi
}

# Static, so that it runs in an empty image and on any host.
build_scripted_agent() {
    cargo rustc -q --locked --release -p scripted-agent -- -C target-feature=+crt-static
    install -D -m 755 "$TARGET/release/scripted-agent" "$CACHE/bin/scripted-agent.new"
    mv "$CACHE/bin/scripted-agent"{.new,}
}

docker_answers() { has docker && docker version >/dev/null 2>&1; }

# Uses the Docker that is there. Otherwise root gets a private daemon, until the script ends. It has
# no bridge and leaves the firewall alone, since sandboxes have no network.
use_docker() {
    docker_answers && return
    ((EUID == 0)) || { say "Docker does not answer, and only root can start a daemon"; return 1; }
    install_for dockerd:docker.io || return
    export DOCKER_HOST=unix://$DOCKER_DIR/docker.sock
    docker_answers && return

    say "Starting a private Docker daemon in $DOCKER_DIR"
    install -d -m 755 "$DOCKER_DIR"
    rm -rf "$DOCKER_DIR/exec" "$DOCKER_DIR/docker.pid"
    echo '{}' >"$DOCKER_DIR/daemon.json"
    dockerd --host "$DOCKER_HOST" --config-file "$DOCKER_DIR/daemon.json" --pidfile "$DOCKER_DIR/docker.pid" \
        --data-root "$DOCKER_DIR/data" --exec-root "$DOCKER_DIR/exec" \
        --bridge none --iptables=false --ip6tables=false --ip-forward=false \
        </dev/null >"$DOCKER_DIR/log" 2>&1 &
    at_exit "kill $! && wait $!"
    local deadline=$((SECONDS + 60))
    until docker_answers; do
        ((SECONDS < deadline)) || die "the daemon did not start; see $DOCKER_DIR/log"
        sleep 0.2
    done
}

# The image for agents from npm, which has no Node. It is the presets' own, except for a private
# daemon, whose machine may have no registry to pull from.
build_test_image() {
    local image=localhost/acpgate-test:1 usual suite mirror
    docker image inspect "$image" >/dev/null 2>&1 && return
    if [[ ${DOCKER_HOST-} != *$DOCKER_DIR* ]]; then
        usual=$(sed -n 's/^const USUAL_IMAGE.*"\(.*\)";/\1/p' "$ROOT/gateway/src/config/agent.rs")
        docker pull --quiet "$usual" >&2 && docker tag "$usual" "$image"
        return
    fi
    install_for mmdebstrap:mmdebstrap || return
    say "Building $image from Debian's packages"
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    # shellcheck disable=SC2016 # apt fills this in
    mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $suite" | sed -n 1p)
    mmdebstrap --quiet --variant=essential --include=git,procps,python3-pip,ca-certificates "$suite" - ${mirror:+"$mirror"} |
        docker import - "$image" >/dev/null
}

# Packs conda-forge's Node as nodejs.org lays out its own, for the tests to serve.
build_node_mirror() {
    [[ -d $CACHE/node-mirror ]] && return
    install_own_node || return
    local version build folder
    version=$("$CACHE/node/bin/node" --version)
    build=node-$version-linux-$("$CACHE/node/bin/node" -p process.arch)
    folder=$CACHE/node-mirror.new/$version
    mkdir -p "$folder"
    tar -C "$CACHE" --transform "s,^node,$build,S" -c node/bin node/lib | gzip -1 >"$folder/$build.tar.gz" &&
        (cd "$folder" && sha256sum "$build.tar.gz" >SHASUMS256.txt) &&
        mv "$CACHE/node-mirror"{.new,}
}

postgres_folder() {
    local found=(/usr/lib/postgresql/*/bin)
    echo "${found[-1]}"
}

install_cluster_tools() {
    install_for "$(postgres_folder)/postgres:postgresql" haproxy:haproxy curl:curl || return
    [[ -x $CACHE/s3/bin/weed ]] && return
    has micromamba || { say "Please install micromamba, to fetch SeaweedFS"; return 1; }
    say "Installing SeaweedFS from conda-forge into $CACHE/s3"
    micromamba create -q -y -p "$CACHE/s3" -c conda-forge seaweedfs >&2
}

# start_services ADDRESS PORT [WRAPPER...]: PostgreSQL, and S3 at the next port, until the script ends.
# SeaweedFS names sockets in /tmp after its ports, so two must not share those, even on different networks.
start_services() {
    local address=$1 port=$2 folder deadline=$((SECONDS + 90))
    folder=$(mktemp -d)
    chmod 755 "$folder"
    at_exit "rm -rf $folder"
    "${@:3}" "$ROOT/scripts/service" postgres "$folder/postgres" "$address" "$port" </dev/null &>"$folder/postgres.log" &
    at_exit "kill -QUIT $! && wait $!"
    "${@:3}" "$ROOT/scripts/service" s3 "$folder/s3" "$address" $((port + 1)) </dev/null &>"$folder/s3.log" &
    # It would take 30 s to stop.
    at_exit "kill -KILL $! && wait $! 2>/dev/null"
    until [[ -e $folder/s3/ready ]] && grep -q 'ready to accept' "$folder/postgres.log"; do
        ((SECONDS < deadline)) || die "PostgreSQL or S3 did not start: $(tail "$folder"/*.log)"
        sleep 0.2
    done
    export ACPGATE_TEST_POSTGRES=postgres://postgres@$address:$port ACPGATE_TEST_S3=$address:$((port + 1))
}

# The test image, with this build of the gateway where conf/Dockerfile puts it, and the scripted agent.
build_gateway_image() {
    local folder=$CACHE/gateway-image
    mkdir -p "$folder"
    strip -o "$folder/acpgate" "$TARGET/debug/acpgate"
    cp "$CACHE/bin/scripted-agent" "$folder"
    printf '%s\n' 'FROM localhost/acpgate-test:1' 'COPY acpgate scripted-agent /usr/local/bin/' 'ENTRYPOINT ["acpgate"]' |
        DOCKER_BUILDKIT=0 docker build --quiet --tag localhost/acpgate-test-gateway:1 --file - "$folder" >/dev/null
}
