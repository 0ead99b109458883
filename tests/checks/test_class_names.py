"""Resolution of labels, and inference of classes from them."""

import pytest

from scanner.checks.class_names import ClassList, NotClassLabelsError, infer_classes


def test_label_resolves_by_name_or_index():
    labels = ["Ice_Cream ", "crane", "0", "3", "3.0", "4", "-1", "nan", "", None, "²", "9" * 5000]
    classes = ClassList(("cat", "crane", "ice cream", "crane"))
    assert classes.resolve_labels(labels, [None] * 12) == [2, 1, 0, 3, 3, *[-1] * 7]


def test_name_from_the_shard_takes_priority_over_the_index():
    labels, label_names = ["0", "0", "1"], ["dog", "cow", "n02"]
    assert ClassList(("cat", "dog")).resolve_labels(labels, label_names) == [1, 0, 1]
    assert infer_classes([], ["cat", "dog"]).resolve_labels(labels, label_names) == [1, -1, -1]


def test_inferred_classes_merge_spellings_and_omit_missing_values():
    labels = ["7", "7.0", "Ice_cream", "ice cream ", "-1", "-1.0", "NaN", "", None, "unlabeled"]
    classes = infer_classes(labels, [])
    assert classes.names == ("7", "Ice_cream")
    assert classes.resolve_labels([*labels, "0"], [None] * 11) == [0, 0, 1, 1, *[-1] * 7]


@pytest.mark.parametrize(
    "labels",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["dog", "hot dog", "golden retriever", "labrador retriever"],
    ],
)
def test_synonyms_and_compound_names_are_classes(labels):
    assert infer_classes(labels * 2, []).names == tuple(sorted(labels))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "cat", "-1", "-1"], "1 distinct value"),
        ([f"a photo of thing {index}" for index in range(50)], "only once"),
        (["0.5", "1.0", "2.5"] * 9, "fractional"),
        (["cat", "dog", "cat|dog"] * 9, "several classes"),
        (["['cat']", "['dog']", "['cat', 'dog']"] * 9, "several classes"),
        (["0", "5", "0 5"] * 9, "several classes"),
        (["[0, 1]", "[1, 0]", "[1, 1]"] * 9, "several classes"),
    ],
)
def test_other_columns_are_not_classes(labels, message):
    with pytest.raises(NotClassLabelsError, match=message):
        infer_classes(labels, [])
