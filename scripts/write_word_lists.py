"""Write the candidates for negative labels: python scripts/write_word_lists.py WORDNET_DIRECTORY

WORDNET_DIRECTORY holds WordNet 3.0's data.noun and data.adj, as Debian's wordnet-base installs
them. Each synset contributes its first word. Only nouns that name something visible are kept.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from scanner.checks import class_prompts

# WordNet's lexicographer files: animal, artifact, attribute, body, food, location, object,
# phenomenon, plant, shape and substance.
VISIBLE_NOUN_FILE_NUMBERS = {5, 6, 7, 8, 13, 15, 17, 19, 20, 25, 27}


def parse_synsets(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each synset's lexicographer file and first word, except proper and Latin names."""
    for line in lines:
        if not line.startswith(" "):  # the license header is indented
            _, file_number, _, _, word, *_ = line.split()
            word = re.sub(r"\(.*\)$", "", word).replace("_", " ")
            if word.islower() and " @i " not in line:
                yield int(file_number), word


def write_word_lists(source_directory: Path, output_directory: Path) -> None:
    """Write `nouns.txt`, `adjectives.txt` and WordNet's `LICENSE`."""
    noun_lines = (source_directory / "data.noun").read_text().splitlines()
    adjective_lines = (source_directory / "data.adj").read_text().splitlines()
    nouns = {
        word
        for file_number, word in parse_synsets(noun_lines)
        if file_number in VISIBLE_NOUN_FILE_NUMBERS
    }
    lines_by_file_name = {
        "nouns.txt": sorted(nouns),
        "adjectives.txt": sorted({word for _, word in parse_synsets(adjective_lines)}),
        "LICENSE": [re.sub(r"^ +\d+ ", "", line).rstrip() for line in noun_lines if line[0] == " "],
    }
    for file_name, lines in lines_by_file_name.items():
        (output_directory / file_name).write_text("".join(f"{line}\n" for line in lines))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_word_lists(Path(sys.argv[1]), class_prompts.WORDNET_DIRECTORY)


if __name__ == "__main__":
    main()
