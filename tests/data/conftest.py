import pytest

import tensor_contracts as tc


@pytest.fixture
def failure():
    """`failure(function, *args)` is the `ContractError` that the call raises."""

    def run(function, *args):
        with pytest.raises(tc.ContractError) as caught:
            function(*args)
        return caught.value

    return run
