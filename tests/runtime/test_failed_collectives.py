import jax
import pytest

from transformer_jax.runtime import memory

FAILURE = "INTERNAL: NCCL operation ncclGroupEnd() failed: unhandled system error"


@pytest.mark.parametrize("processes", [1, 2])
def test_an_nccl_error_is_quoted_and_suggests_another_process_only_if_there_is_one(processes, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    with pytest.raises(ConnectionError, match="NCCL_DEBUG") as raised, memory.explain_runtime_errors():
        raise jax.errors.JaxRuntimeError(FAILURE)
    assert FAILURE in str(raised.value) and ("another process" in str(raised.value)) == (processes > 1)
