"""Takes each guard of the remote protocol out in turn, and checks that the test of its race then fails.

It edits the sources in place and puts them back, so run it on a tree that nothing else is building. It takes some
minutes. Usage: python tools/checks/guards.py [PART-OF-A-TEST'S-NAME...]
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GC = "src/remote/upkeep/gc.cpp"
STOCK = "src/transfer/stock.cpp"

# The guard, the tests that need it, and the edit that takes it out.
GUARDS = [
    (
        "a push looks again after a gc",
        ["GcDeletesAPackThatAPushMeantToShare", "GcTakesAStalledPushsPacksForLitter"],
        (STOCK, " && root.collections == root_->collections", ""),
    ),
    (
        "a push gives up its packs below the floor",
        ["GcTakesAStalledPushsPacksForLitter"],
        (STOCK, "if (key.stamp < root_->floor) continue;", ""),
    ),
    (
        "gc deletes only after its commit",
        ["APushCommitsWhileGcMarks"],
        (GC, "    return next;\n", "    sweep();\n    return next;\n"),
    ),
    (
        "gc keeps what was pushed while it worked",
        ["APushCommitsWhileGcMarks"],
        ("src/remote/upkeep/gc_plan.cpp", "    needed_.emplace(Kind::pack, pack);\n", ""),
    ),
    (
        "gc deletes only below its floor",
        ["GcSparesWhatIsAboveItsFloor"],
        (GC, "object.second.stamp >= floor", "floor == 1"),
    ),
    (
        "stamps are never below the floor",
        ["ASlowClockStillStampsAboveTheFloor"],
        ("src/remote/object.cpp", "std::max(stamp_now(backend), floor)", "stamp_now(backend) + 0 * floor"),
    ),
    (
        "keys are never used twice",
        ["ALateDeleteMissesWhatWasUploadedAgain"],
        ("src/remote/pack_writer.cpp", "Key::fresh(backend_, floor_)", "Key{Digest::of(bytes), 1}"),
    ),
    (
        "a commit looks for its token",
        ["ACommitWhoseAnswerIsLostIsMadeOnce"],
        ("src/remote/commit.cpp", "next_->tokens.back()) > 0", "next_->tokens.back()) > 9"),
    ),
    (
        "a repack gives up its packs below the floor",
        ["ARepackIsSweptBeforeItCommits"],
        ("src/remote/upkeep/repack.cpp", "copy.second.pack.stamp < floor", "copy.second.length == 0"),
    ),
    (
        "gc starts again after another gc",
        ["ASlowGcDoesNotReviveWhatAnotherDeleted"],
        (GC, "!plan_ || !plan_->serves(root)", "!plan_"),
    ),
    (
        "a reader follows a repack",
        ["APullOutlivesARepack", "AnOpenModelOutlivesARepackButNotItsRemoval"],
        ("src/remote/remote_model.cpp", "!missing.empty() && !follow_gc()", "!missing.empty()"),
    ),
    (
        "gc stops at a record that it cannot read",
        ["GcDeletesNothingWhileARecordIsUnreadable"],
        (
            "src/remote/client.cpp",
            "throw CorruptError(advice(error));",
            "return RemoteHistory::empty(name, error.what());",
        ),
    ),
]


def outcome(test: str) -> str:
    run = subprocess.run([ROOT / "tools/test", f"RemoteRaces.{test}"], capture_output=True, text=True, check=False)
    if f"[  FAILED  ] RemoteRaces.{test}" in run.stdout:
        return "fails"
    return "passes" if "[  PASSED  ] 1 test" in run.stdout else f"does not run:\n{run.stdout[-2000:]}"


def main(patterns: list[str]) -> int:
    sound = True
    for guard, tests, (name, old, new) in GUARDS:
        if patterns and not any(pattern in test for pattern in patterns for test in tests):
            continue
        path = ROOT / name
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"{name} no longer holds {old!r} once; update this list")
        path.write_text(source.replace(old, new))
        try:
            outcomes = {test: outcome(test) for test in tests}
        finally:
            path.write_text(source)
        for test, result in outcomes.items():
            print(f'without "{guard}", {test} {result}', flush=True)
            sound &= result == "fails"
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
