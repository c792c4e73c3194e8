import pytest
from synthetic_speech import random_whisper

import transformer_jax as tj


@pytest.fixture(scope="package")
def whisper():
    return random_whisper()


@pytest.fixture(scope="package")
def whisper_folder(whisper, tmp_path_factory):
    tj.save(folder := tmp_path_factory.mktemp("whisper"), *whisper)
    return folder


@pytest.fixture(scope="package")
def transcriber(whisper):
    return tj.Transcriber(*whisper)
