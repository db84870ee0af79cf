import re
from pathlib import Path

import reference_codings

PAGE = Path(__file__).resolve().parents[2] / "schema/codings.md"


def unhex(cell: str) -> bytes:
    return b"".join(bytes.fromhex(word) * int(times or 1) for word, times in re.findall(r"(\w+)\*?(\d*)", cell))


def test_the_examples_decode_as_the_page_says() -> None:
    rows = re.findall(r"^\| (`.*)\|(.*)\|(.*)\|$", PAGE.read_text().partition("## Examples")[2], re.MULTILINE)
    examples = [[unhex(cell) for cell in row] for row in rows]
    assert {coded[0] for coded, _, _ in examples} == {1, 2, 3, 4, 5}
    for coded, base, chunk in examples:
        assert reference_codings.decode(coded, base or None, len(chunk)) == chunk, coded.hex()
