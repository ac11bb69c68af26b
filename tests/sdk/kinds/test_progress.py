import random

from hyperfed.kinds.batch.progress import Progress, carried_by, resuming


def indexes(text):
    ranges = ([int(n) for n in part.split("-")] for part in filter(None, text.split(",")))
    return {n for ends in ranges for n in range(ends[0], ends[-1] + 1)}


def test_a_union_agrees_with_sets():
    rng = random.Random(1)
    for _ in range(300):
        done, failed = ([set(rng.sample(range(20), rng.randrange(15))) for _ in "ab"] for _ in "ab")
        texts = ([",".join(map(str, each)) for each in sets] for sets in (done, failed))
        union = Progress.union(Progress(0, *pair) for pair in zip(*texts, strict=True))
        assert indexes(union.completed) == done[0] | done[1]
        assert indexes(union.failed) == (failed[0] | failed[1]) - done[0] - done[1]
        assert union.finished == len(set().union(*done, *failed))


def test_ranges_are_joined_and_nonsense_is_left_out():
    assert Progress.union([Progress(0, "3,0-2,x,9-7,,12")]) == Progress(5, "0-3,12")


def test_plain_completions_count_those_of_earlier_attempts_already():
    assert Progress.union([Progress(3), Progress(5)]).left_of({"completions": 8}) == 3


def test_a_resuming_job_starts_no_pod_and_says_what_is_done():
    job = resuming({"metadata": {}, "spec": {"parallelism": 4}}, Progress(2, "0,2", "1"))
    assert (job["spec"]["parallelism"], carried_by(job)) == (0, Progress(2, "0,2", "1"))
