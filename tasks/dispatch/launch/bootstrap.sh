# Makes a host ready: sh -c "$(cat bootstrap.sh)" sh CODE_HASH [LIBRARIES_HASH PYTHON_VERSION], with a tar on stdin.
# Whatever is there already is kept, and whatever was cut short is made again.
set -eu
root=${PODTUNE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/podtune}
mkdir -p "$root/code" "$root/envs"
root=$(cd "$root" && pwd)
exec 9>"$root/setup.lock"
flock 9

if [ -d "$root/code/$1" ]; then
    cat >/dev/null
else
    rm -rf "$root/code/partial"
    mkdir "$root/code/partial"
    tar -xzmf - -C "$root/code/partial"
    mv "$root/code/partial" "$root/code/$1"
fi

if [ $# -gt 1 ]; then
    env=$root/envs/$2
    if [ ! -e "$env/ready" ]; then
        # uv is one binary, which any pip can fetch, and it finds or downloads the Python that we need.
        PATH=$PATH:$root/uv/bin:$HOME/.local/bin
        command -v uv >/dev/null ||
            python3 -m pip install --quiet --upgrade --only-binary :all: --target "$root/uv" uv >&2 ||
            curl -fsSL https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$root/uv/bin sh >&2
        rm -rf "$env"
        uv venv --quiet --no-project --python "$3" "$env"
        status=0
        complaint=$(cd "$root/code/$1" && uv pip install --quiet --python "$env" -r requirements.txt 2>&1) || status=$?
        if [ $status = 1 ]; then # The requirements cannot be met. For a network's failure, uv gives 2.
            printf '@refused\n%s\n' "$complaint"
            exit 0
        elif [ $status != 0 ]; then
            printf '%s\n' "$complaint" >&2
            exit $status
        fi
        touch "$env/ready"
        echo "@installed"
    fi
    ln -sfn "$env" "$root/env"
fi
echo "@root $root"
