"""What a run of generated programs found, and which rules it reached."""

import collections
import re
from dataclasses import dataclass, field

import build_tree
from generator.options import pass_names
from generator.oracles import Finding

# It batches plugins' ops alone, and their tests hold it to both oracles.
_NEEDS_PLUGIN = "batch_custom"
_NEEDS_WEIGHTS = "unused-weight"  # test_folding.py gives generated programs some.


@dataclass
class Tally:
    agreed: int = 0
    faulty: list[Finding] = field(default_factory=list)
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)
    remarks: collections.Counter[tuple[str, str, bool]] = field(default_factory=collections.Counter)

    def add(self, finding: Finding) -> None:
        if finding.faults:
            self.faulty.append(finding)
        elif finding.skipped:
            self.skipped[finding.skipped] += 1
        else:
            self.agreed += 1
            self.remarks.update(finding.remarks)

    def unfired(self) -> list[str]:
        """The passes, and the rules that their source names, which never applied."""
        source = "".join(p.read_text() for p in (build_tree.REPOSITORY / "passes").rglob("*.cc"))
        rules = " ".join(re.findall(r"\bApplied\(([^,;]*)", source))
        constants = dict(re.findall(r'\b(k[A-Z]\w+) = ("[\w-]+")', source))
        literals = re.sub(r"\w+", lambda word: constants.get(word[0], word[0]), rules)
        fired = {part for name, code, applied in self.remarks if applied for part in (name, code)}
        wanted = {*pass_names(), *re.findall(r'"([\w-]+)"', literals)} - {
            _NEEDS_PLUGIN,
            _NEEDS_WEIGHTS,
        }
        return sorted(wanted - fired)

    def __str__(self) -> str:
        lines = []
        for title, wanted in (("Applied", True), ("Declined", False)):
            lines.append(f"{title}:")
            for (name, code, applied), count in sorted(self.remarks.items()):
                lines += [f"{count:9} {name}: {code}"] * (applied == wanted)
        if self.remarks:
            lines.append(f"Never applied: {', '.join(self.unfired()) or 'none'}")
        lines += [f"{count} skipped: {reason}" for reason, count in self.skipped.items()]
        return "\n".join([*lines, f"{self.agreed} agree, and {len(self.faulty)} do not"])
