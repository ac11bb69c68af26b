from hyperfed.shortening import LONGEST_MESSAGE, shortened


def test_a_message_within_the_limit_is_whole():
    assert shortened("x" * LONGEST_MESSAGE) == "x" * LONGEST_MESSAGE


def test_a_longer_one_keeps_its_subject_and_its_cause():
    short = shortened(f"pod a: {'x' * 5000}: out of quota", 200)
    assert len(short) <= 200
    assert short.startswith("pod a: ")
    assert "x [shortened from 5021 characters] x" in short
    assert short.endswith(": out of quota")
