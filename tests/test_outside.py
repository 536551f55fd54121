import pytest

import outside


@pytest.mark.parametrize(("required", "outcome"), [(False, pytest.skip.Exception), (True, pytest.fail.Exception)])
def test_a_missing_program_is_named(monkeypatch, required, outcome):
    monkeypatch.setattr(outside, "REQUIRED", required)
    with pytest.raises(BaseException, match="needs no-such-program") as raised:
        outside.program("no-such-program")
    assert raised.type is outcome
