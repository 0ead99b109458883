"""Language identification, alone and as the column `language`."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier, visit_counts

import scanner
from scanner.scorers.language_identifier import BatchLanguageIdentifier
from tests.support import query_rows, write_shard

LANGUAGES_BY_CAPTION = {
    "A man walks his dog past an old house.": "en",
    "golden retriever": "en",
    "ox": "en",
    "Nike Air Max 90": "en",
    "hd | wallpaper | free | 4k | download": "en",
    "Ein Mann steht mit seinem Hund vor dem alten Haus.": "de",
    "ROTES FAHRRAD MIT KORB 28x1.75 #A4711 🚲🚲🚲": "de",
    "Deux enfants jouent dans le jardin": "fr",
    "Рыжая кошка спит на подоконнике": "ru",
    "一只小狗在草地上奔跑": "zh",
    "公園で犬が走っている": "ja",
    "قطة تجلس على الطاولة": "ar",
    "Kaksi lasta leikkii puutarhassa": "fi",
    "": None,
    "?!": None,
    "12345": None,
    "🐈🐈": None,
    "IMG_0001.jpg": None,
    "https://example.com/a": None,
    "Lorem ipsum dolor sit amet consectetur": None,
    "xqzj wvkpt hgfdy mbrlq ojxzu ktwpv nqyfd": None,
    b"A man riding a brown horse on a beach at sunset.".decode("utf-16-le"): None,
}


@pytest.fixture(scope="module")
def identifier():
    return BatchLanguageIdentifier()


def test_languages_are_identified_in_any_batch(identifier):
    captions = list(LANGUAGES_BY_CAPTION)
    languages = identifier.identify_languages(captions).to_pylist()
    assert dict(zip(captions, languages, strict=True)) == LANGUAGES_BY_CAPTION
    assert [identifier.identify_languages([text])[0].as_py() for text in captions] == languages


def test_ngram_counts_match_py3langid(identifier):
    model = LanguageIdentifier.from_model_file(MODEL_FILE)
    counts_NF = identifier.count_ngrams(pa.array(LANGUAGES_BY_CAPTION.keys()))
    for index, caption in enumerate(LANGUAGES_BY_CAPTION):
        expected = visit_counts(
            model.tk_nextmove, model._rowbase, model.tk_output, caption.encode()
        )
        row = counts_NF[[index]]
        assert dict(zip(row.indices, row.data, strict=True)) == (expected or {})


def test_accuracy_on_real_captions(identifier, shared_data):
    table = pq.read_table(shared_data / "real/languages.parquet").to_pydict()
    languages = identifier.identify_languages(table["caption"]).to_pylist()
    assert sum(map(str.__eq__, table["truth"], map(str, languages))) >= 0.97 * len(languages)
    class_names = (shared_data / "imagenet-classes.txt").read_text().splitlines()
    assert identifier.identify_languages(class_names).to_pylist().count("en") >= 950


@pytest.mark.slow
def test_scan_publishes_language_and_skips_uncovered_ones(tmp_path, reference):
    captions = ["a red dog sits on the table", "Рыжая кошка спит на подоконнике", "12345", None]
    data = write_shard(tmp_path / "a.parquet", pa.table({"caption": captions}))
    scanner.scan(data, tmp_path / "run", reference=reference)
    sql = "SELECT language, ood_score IS NOT NULL FROM audit ORDER BY row"
    expected_rows = [("en", True), ("ru", False), (None, True), (None, False)]
    assert query_rows(tmp_path / "run", sql) == expected_rows
