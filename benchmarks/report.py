"""Write the manual's speed table, its chart and the status table from the records in benchmarks/results.

Records that gpu_run.py wrote on another machine, given as arguments, are merged in first.
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from gpu import record, status, targets
from gpu.record import Record

PEERS = {"torchtitan": "torchtitan", "transformers": "transformers with Liger", "generate": "transformers' `generate`"}


def take_in(path: Path) -> None:
    """A machine without the repository cannot name the commit, so it is filled in here."""
    new = record.read(path)
    if new.get("machine", {}).get("platform") != "gpu":
        raise record.RecordError(f"{path} is not a record from a card")
    home = record.RESULTS / f"{record.card_name(new['machine']['device'])}.json"
    merged = record.merge(record.read(home), new)
    unnamed = [entry for section in record.SECTIONS for entry in merged[section].values() if not entry["commit"]]
    commits = {source: record.commit_of(source) for source in {entry["source"] for entry in unnamed}}
    for entry in unnamed:
        entry["commit"] = commits[entry["source"]]
    record.save(merged, home)


def table(rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def speed_rows(h100: Record) -> list[list[str]]:
    def rate(tokens: float | None, gib: float | None) -> str:
        return "not measured" if not tokens else f"{tokens:,.0f}" + (f" ({gib:.1f} GiB)" if gib else "")

    rows = [["Workload", "jengine", "Beside", "Its rate", "Ratio", "Commit"]]
    for name, target in targets.TARGETS.items():
        entry, ratio = h100["workloads"].get(name, {}), targets.ratio(name, h100["workloads"])
        beside = PEERS[target.peer] if target.peer else f"jengine's `{target.beside}`" if target.beside else ""
        other = rate(entry["peer"], entry.get("peer_peak_gib")) if entry and target.peer else ""
        if entry and target.beside and ratio:
            other = rate(entry["jengine"] / ratio, None)
        own, commit = rate(entry.get("jengine"), entry.get("peak_gib")), status.commit(entry) if entry else ""
        if share := entry.get("bandwidth_share"):
            own += f", {share:.0%} of the bandwidth"
        rows.append([f"`{name}`", own, beside, other, f"{ratio:.2f}" if ratio else "", commit])
    return rows


def headline(h100: Record) -> str:
    def ratio(entry: Mapping[str, float]) -> str:
        return f" ({entry['jengine'] / entry['peer']:.2f} times torchtitan)" if entry["peer"] else ""

    dense = h100["workloads"]["dense"]
    moe = h100["workloads"]["moe"]
    commits = " and ".join(dict.fromkeys(map(status.commit, (dense, moe))))
    return (
        f"- On one H100, at commit {commits}: {dense['jengine']:,.0f} tokens a second{ratio(dense)} on Qwen3-1.7B,\n"
        f"  and {moe['jengine']:,.0f}{ratio(moe)} on four layers of Qwen3-30B-A3B."
    )


def pages(records: Mapping[str, Record]) -> dict[Path, str]:
    """Each page's text, with its generated part written anew."""
    parts = {
        "README.md": headline(records["h100"]),
        "docs/performance.md": table(speed_rows(records["h100"])),
        "docs/status.md": table(status.rows(records)),
    }
    written = {}
    for page, part in parts.items():
        before, _, after = re.split(
            r"(?s)(?<=benchmarks/report.py -->\n)(.*)(?=<!-- end -->)", (record.ROOT / page).read_text()
        )
        written[record.ROOT / page] = f"{before}{part}\n{after}"
    return written


def draw(h100: Record, path: Path) -> None:
    entries = {name: h100["workloads"][name] for name in targets.TARGETS if name in h100["workloads"]}
    figure = Figure(figsize=(7, 0.9 + 0.7 * len(entries)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(entries))
    for side, color, shift in (("jengine", "C0", -0.2), ("peer", "0.7", 0.2)):
        rates = [entry[side] or 0 for entry in entries.values()]
        bars = axes.barh(rows + shift, rates, 0.38, label=side, color=color)
        axes.bar_label(bars, [f"{rate:,.0f}" if rate else "" for rate in rates], padding=3)
    axes.set(yticks=rows, yticklabels=list(entries), xlabel="tokens a second on one H100")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)


def read_records() -> dict[str, Record]:
    return {path.stem: record.read(path) for path in sorted(record.RESULTS.glob("*.json"))}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, metavar="RECORD", help="such as DIR/h100.json")
    for path in parser.parse_args(argv).records:
        take_in(path)
    records = read_records()
    for page, text in pages(records).items():
        page.write_text(text)
    draw(records["h100"], record.ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    try:
        main()
    except record.RecordError as error:
        sys.exit(str(error))
