import re


def test_no_request_fails_or_sees_mixed_weights_through_a_promotion_and_a_rollback(run_example):
    *steps, requests, sizes = run_example("serve_finetunes.py").splitlines()
    assert steps == [f"3 workers serve billing:v{number}" for number in (1, 2, 1)]
    assert re.fullmatch(r"\d+ requests: 0 failed, 0 wrong", requests)
    logical, stored = (int(number.replace(",", "")) for number in re.findall(r"[\d,]+", sizes))
    assert stored < logical / 2
