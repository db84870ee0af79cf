"""Adds up the results that tools/check left in a folder, and prints them as the last line."""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcomes(step: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    if (report := step.with_suffix(".xml")).exists():
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            skipped = "skipped" in tags or case.get("result") == "skipped"
            counts["failed" if tags & {"failure", "error"} else "skipped" if skipped else "passed"] += 1
    elif (report := step.with_suffix(".tap")).exists():
        for verdict, rest in re.findall(r"^(ok|not ok) \d+(.*)", report.read_text(errors="replace"), re.MULTILINE):
            counts["failed" if verdict != "ok" else "skipped" if "# skip" in rest.lower() else "passed"] += 1
    elif step.read_text().strip() == "0":
        counts["passed"] = 1
    # A crash, or a sanitiser's report at exit, fails no single test.
    if step.read_text().strip() != "0":
        counts["failed"] = max(counts["failed"], 1)
        print(f"FAILED: {step.stem}")
    return counts


def main() -> int:
    total: Counter[str] = sum(map(outcomes, sorted(Path(sys.argv[1]).glob("*.status"))), Counter())
    if total["skipped"]:
        print(f"{total['skipped']} skipped; each suite gives its reasons above")
    print(f"{total['passed']} passed, {total['failed']} failed")
    return 1 if total["failed"] or not total["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
