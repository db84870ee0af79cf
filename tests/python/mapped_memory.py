"""Which bytes of which file an address shows."""

from pathlib import Path


class Mappings:
    def __init__(self):
        rows = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
        self.rows = [(*(int(n, 16) for n in (*row[0].split("-"), row[2])), row[5]) for row in rows if len(row) == 6]

    def place(self, address):
        """The segment and the offset, or None if it is in no segment."""
        for start, end, offset, path in self.rows:
            if start <= address < end and path.endswith(".seg"):
                return path, offset + address - start
        return None

    def places(self, module):
        """Of the parameters that are too large to be copied for being duplicates."""
        return {name: self.place(one.data_ptr()) for name, one in module.named_parameters() if one.nbytes > 4096}
