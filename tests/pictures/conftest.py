from functools import cache

import pytest

from tests.pictures.families import picture_overrides, save_picture_rows, save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda name: save_vision_model(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture(scope="session")
def picture_rows(tmp_path_factory):
    return save_picture_rows(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def step_on_pictures(train, vision_model, picture_rows):
    return lambda name, *more, **how: train(*picture_overrides(vision_model(name), picture_rows), *more, **how)
