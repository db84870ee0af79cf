# shellcheck shell=bash
# Sourced by the scripts in this folder: installs what is missing, and builds under build/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build/venv
export PATH=$venv/bin:$PATH MSTORE_BUILD=$root/build/release
export PERL5LIB=$MSTORE_BUILD/bindings/perl/lib${PERL5LIB:+:$PERL5LIB}
# The wheel and the Meson build compile the same core; relative paths let ccache see that. Where no locale is
# set, Python sets one for its children, which must not count as a difference.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_SLOPPINESS=locale PIP_DISABLE_PIP_VERSION_CHECK=1
# Without cached bytecode, each of the tests' processes compiles torch anew.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
# nproc would otherwise follow OMP_NUM_THREADS.
cores=$(env -u OMP_NUM_THREADS nproc)

say() {
  printf '\n== %s\n' "$*"
}

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    printf '%s\n' "$output" | tail -n 200 >&2
    return 1
  }
}

apt_install() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  quietly "${as_root[@]}" apt-get update &&
    quietly "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
}

# Takes files that list Debian packages.
install_debian() {
  local package missing=()
  while read -r package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done < <(grep -hv -e '^#' -e '^$' "$@")
  ((${#missing[@]} > 0)) || return 0
  if ((EUID == 0)) || command -v sudo >/dev/null; then
    say "installing ${missing[*]}"
    apt_install "${missing[@]}" && return
  fi
  echo "packages are missing; as root, run: apt-get install ${missing[*]}" >&2
  return 1
}

# Takes a virtual environment's folder, then requirements files. $PYTHON makes the environment, if that is set.
install_python() {
  local folder=$1 file arguments=()
  shift
  for file; do arguments+=(-r "$file"); done
  [[ -x $folder/bin/pip ]] || "${PYTHON:-python3}" -m venv "$folder" || return
  quietly "$folder/bin/pip" install --no-compile "${arguments[@]}"
}

install_tools() {
  install_debian "$root"/tools/needs/build.apt "$root"/tools/needs/check*.apt && install_python "$venv" "$root"/tools/needs/build.pip
}

install_mxnet() {
  install_python "$root"/build/mxnet-venv "$root"/tools/needs/mxnet-env.pip &&
    quietly "$root"/build/mxnet-venv/bin/pip install --no-compile --no-deps mxnet==1.9.1 || return
  local site=("$root"/build/mxnet-venv/lib/python*/site-packages)
  cp "$root"/tools/needs/numpy1_names.py "${site[0]}" && echo "import numpy1_names" >"${site[0]}/numpy1_names.pth"
}

find_conda() {
  command -v micromamba || command -v mamba || command -v conda
}

# Takes a new environment's folder, then packages of conda-forge and options.
create_conda() {
  local conda
  [[ -d $1/conda-meta ]] && return
  conda=$(find_conda) || {
    echo "this needs ${*:2} from conda-forge; install micromamba" >&2
    return 1
  }
  quietly "$conda" create -y --override-channels -c conda-forge -p "$(realpath -m "$1")" "${@:2}" || {
    rm -rf "$1"
    return 1
  }
}

# Takes a version such as 3.10, and puts that Python in build/python-3.10.
install_conda_python() {
  create_conda "$root/build/python-$1" "python=$1"
}

# Takes PROGRAM=PACKAGE pairs of conda-forge, since Debian has no S3 server.
install_servers() {
  local pair conda missing=() verb=create prefix=$root/build/servers
  for pair; do [[ -x $prefix/bin/${pair%%=*} ]] || missing+=("${pair#*=}"); done
  ((${#missing[@]} > 0)) || return 0
  if ! conda=$(find_conda); then
    echo "some tests need ${missing[*]} from conda-forge; install micromamba to run them" >&2
    [[ ${CI:-} != true ]]
    return
  fi
  [[ -d $prefix/conda-meta ]] && verb=install
  quietly "$conda" "$verb" -y -p "$prefix" --override-channels -c conda-forge "${missing[@]}"
}

install_long_servers() {
  install_servers weed=seaweedfs garage=garage s5cmd=s5cmd 'llama-completion=llama.cpp=*=cpu*'
}

install_long_packages() {
  install_python "$venv" "$root"/tools/needs/long.pip && install_transformers_4 && install_torchvision &&
    install_oldest oldest-1 && install_oldest oldest-2
}

# Takes the name of a list in tools/needs. torch comes from conda-forge, since PyPI's is several gigabytes with CUDA.
install_oldest() {
  local list=$root/tools/needs/$1.pip prefix=$root/build/$1 torch
  cmp -s "$list" "$prefix/installed.pip" && return
  torch=$(sed -n 's/^torch==\(.*\)\.\*$/\1.0/p' "$list")
  rm -rf "$prefix"
  create_conda "$prefix" python=3.11 pip "pytorch=$torch=cpu_generic*" "$(grep '^numpy==' "$list")" &&
    install_python "$prefix" "$list" && cp "$list" "$prefix/installed.pip"
}

# To load exports with. It goes in a folder of its own, and uses the environment's torch.
install_transformers_4() {
  [[ -d $root/build/transformers-4 ]] ||
    quietly "$venv/bin/pip" install --no-compile --no-deps --target "$root"/build/transformers-4 -r "$root"/tools/needs/transformers-4.pip
}

# In a folder of its own too, since the other tests are without it. PyPI's build needs a torch with CUDA.
install_torchvision() {
  local python
  python=$("$venv/bin/python" -c 'import sys; print("py%d%d" % sys.version_info[:2])')
  create_conda "$root"/build/torchvision "torchvision=0.28.*=cpu_$python*" libstdcxx libgcc --no-deps
}

install_test_packages() {
  install_python "$venv" "$root"/tools/needs/check*.pip && install_mxnet && install_servers minio=minio-server
}

# Takes a build's name, then Meson's options.
configure() {
  local folder=$root/build/$1 again=()
  shift
  [[ -f $folder/build.ninja ]] && again=(--reconfigure)
  quietly meson setup "${again[@]}" "$folder" "$root" "$@"
}

compile() {
  local folder=$root/build/$1
  shift
  quietly ninja -C "$folder" -j "$cores" "$@"
}

# Builds the library, the command and the Perl module, and installs the Python package. Takes Meson's options.
build_everything() {
  local option wheel_options=()
  for option; do [[ $option == -Dtests=* ]] || wheel_options+=("-Csetup-args=$option"); done
  say "building (a few minutes, the first time)"
  configure release -Dperl=enabled -Dunity=on -Dunity_size=100 "$@" && compile release &&
    quietly pip install --no-build-isolation --no-deps --force-reinstall "-Cbuild-dir=$root/build/wheel" \
      "-Ccompile-args=-j$cores" "${wheel_options[@]}" "$root"
}
