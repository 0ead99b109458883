"""The bundled WordNet word lists."""

from scanner.checks.class_prompts import WORDNET_DIRECTORY, build_candidate_prompts


def test_word_lists_are_bundled_with_their_license():
    assert min(map(len, build_candidate_prompts().values())) > 10_000
    assert "Princeton University" in (WORDNET_DIRECTORY / "LICENSE").read_text()
