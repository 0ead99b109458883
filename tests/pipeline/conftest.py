"""Gives each test a fresh copy of its module's `template_directory`, at the scanned path."""

import shutil

import pytest


@pytest.fixture
def data(template_directory):
    directory = shutil.copytree(template_directory, template_directory.with_name("working"))
    yield directory / "data"
    shutil.rmtree(directory)


@pytest.fixture
def run(data):
    return data.with_name("run")
