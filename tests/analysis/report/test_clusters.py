from scanner.analysis.report.clusters import select_distinctive_words


def test_name_has_words_that_are_frequent_in_the_cluster_and_rare_elsewhere():
    members = [{"stock", "skier", "snow"}] * 30 + [{"stock", "skiers", "snow"}] * 10
    members += [{"stock", "slope"}] * 8 + [{"rare"}] * 2
    others = [{"stock", "kitchen"}] * 400
    assert select_distinctive_words(members, others) == ["snow", "skier", "slope"]
    assert select_distinctive_words([set()] * 50, others) == []
