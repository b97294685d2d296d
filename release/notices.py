"""Prints the licences of the crates that are linked into the binary, which ask to be passed on with it."""

import json
import subprocess
from pathlib import Path

PREFIXES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    tree = cargo("tree", "--package=berth-hpc", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    # Many crates have the same text.
    crates_by_text: dict[str, list[str]] = {}
    for crate in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            files = sorted(Path(crate["manifest_path"]).parent.iterdir())
            texts = [
                file.read_text()
                for file in files
                if file.name.upper().startswith(PREFIXES) and file.is_file()
            ]
            for text in texts or [f"Licensed under {crate['license']}."]:
                crates_by_text.setdefault(text.strip(), []).append(f"{crate['name']} {crate['version']}")
    for text, crates in crates_by_text.items():
        print(f"{'=' * 80}\n{', '.join(crates)}\n\n{text}\n")


if __name__ == "__main__":
    main()
