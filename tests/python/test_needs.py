"""A missing build dependency fails with the one apt line that mends it. Each is hidden for real, behind links."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NOBODY = 65534
PROGRAMS = {
    "g++": r".*\+\+.*|icp[cx]",
    "pkg-config": r".*pkg-?conf.*",
    "swig": "swig",
    "flatbuffers-compiler": "flatc",
}
HEADERS = {
    "libboost-dev": "boost",
    "libcli11-dev": "CLI",
    "libflatbuffers-dev": "flatbuffers",
    "libprotozero-dev": "protozero",
    "libxxhash-dev": "xxhash.h",
    "nlohmann-json3-dev": "nlohmann",
}
PC_FILES = {
    "libsqlite3-dev": "sqlite3.pc",
    "zlib1g-dev": "zlib.pc",
    "libzstd-dev": "libzstd.pc",
    "libssl-dev": "libcrypto.pc",
}
PERL_MODULES = {"pdl": "PDL/Core/Dev.pm"}


def link_all(folder, sources, hidden):
    """Fills a folder with links to what the sources hold, less the names that match a hidden pattern."""
    folder.mkdir(parents=True)
    entries = {path.name: path for source in reversed(sources) for path in Path(source).glob("*")}
    for name, path in entries.items():
        if not any(re.fullmatch(pattern, name) for pattern in hidden):
            (folder / name).symlink_to(path)
    return str(folder)


def without(packages, folder):
    """The environment of a machine that lacks these Debian packages."""

    def files(table):
        return [table[package] for package in packages if package in table]

    pc_path = subprocess.check_output(["pkg-config", "--variable=pc_path", "pkg-config"], text=True).strip()
    link_all(folder / "usr/include", ["/usr/include"], files(HEADERS))
    for module in files(PERL_MODULES):
        (folder / module).parent.mkdir(parents=True)
        (folder / module).write_text("die;")
    return {
        "PATH": link_all(folder / "bin", os.get_exec_path(), files(PROGRAMS)),
        "PKG_CONFIG_LIBDIR": link_all(folder / "pc", pc_path.split(":"), files(PC_FILES)),
        "CPPFLAGS": f"-isysroot {folder}",
        "PERL5LIB": str(folder),
    }


def asked_for(command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options)
    lines = re.findall(r"apt-get install (.*)", done.stdout)
    assert done.returncode != 0 and len(lines) == 1, done.stdout
    return set(lines[0].split())


def meson_asks_for(hidden, folder, *options):
    return asked_for(["meson", "setup", folder / "build", ROOT, *options], env=without(hidden, folder))


def test_meson_names_all_that_is_missing_at_once(tmp_path):
    hidden = {"swig", "flatbuffers-compiler", *HEADERS, *PC_FILES, *PERL_MODULES}
    assert meson_asks_for(hidden, tmp_path, "-Dperl=enabled") == hidden


@pytest.mark.parametrize("package", ["libxxhash-dev", "libsqlite3-dev"])
def test_meson_names_nothing_else_nor_what_only_an_optional_binding_needs(tmp_path, package):
    assert meson_asks_for({package, "swig", "pdl"}, tmp_path) == {package}


def test_meson_also_names_what_it_cannot_look_for(tmp_path):
    assert meson_asks_for({"g++"}, tmp_path / "a") == {"g++", "libcurl4-openssl-dev", *HEADERS}
    assert meson_asks_for({"pkg-config"}, tmp_path / "b") == {"pkg-config", *PC_FILES}


def test_meson_names_pythons_headers(tmp_path):
    # Python takes the folder above its program for its prefix, if its library is there.
    (tmp_path / "python/bin").mkdir(parents=True)
    python = shutil.copy(Path(sys.executable).resolve(), tmp_path / "python/bin")
    (tmp_path / "python/lib").symlink_to(Path(sysconfig.get_path("stdlib")).parent)
    (tmp_path / "native.ini").write_text(f"[binaries]\npython = '{python}'\n")
    options = ["-Dpython=true", "-Dperl=disabled", f"--native-file={tmp_path / 'native.ini'}"]
    assert meson_asks_for({}, tmp_path, *options) == {"python3-dev"}


def test_pip_shows_the_line(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", ROOT]
    hidden = {"swig", "libboost-dev"}
    assert asked_for(command, env=without(hidden, tmp_path), cwd=tmp_path) == hidden


@pytest.mark.parametrize("sudo", ["absent", "refusing"])
def test_quickstart_gives_the_line_to_a_user_who_is_not_root(sudo):
    # Not under tmp_path, which no other user can enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copytree(ROOT / "tools", folder / "tools")
        link_all(folder / "bin", ["/usr/bin"], ["sudo"])
        if sudo == "refusing":
            (folder / "bin/sudo").symlink_to("/usr/bin/false")
        hidden = {"g++", "libxxhash-dev", "pdl"}
        entries = Path("/var/lib/dpkg/status").read_text(encoding="utf-8").split("\n\n")
        kept = [entry for entry in entries if entry and entry.split()[1] not in hidden]
        (folder / "status").write_text("\n\n".join([*kept, ""]), encoding="utf-8")
        environment = {"PATH": str(folder / "bin"), "DPKG_ADMINDIR": name}
        user = NOBODY if os.geteuid() == 0 else None
        assert asked_for([folder / "tools/quickstart"], env=environment, cwd=folder, user=user) == hidden


def test_the_set_up_scripts_install_all_that_meson_can_ask_for():
    named = set(re.findall(r"'([a-z0-9+-]+)':", (ROOT / "tools/needs/meson.build").read_text()))
    listed = {line for name in ("build.apt", "check.apt") for line in (ROOT / "tools/needs" / name).read_text().split()}
    assert named - listed == {"gcc"}, "g++ brings gcc"
