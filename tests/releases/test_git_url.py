"""pip's build from a git URL. It repeats the build and the training of the wheel's test in tests/scripts."""

import shutil

from support.packaging import assert_self_contained, assert_trains_the_example, install, repository_in


def test_a_git_url_installs_and_trains_the_example(tmp_path):
    source = repository_in(tmp_path / "source")
    package = install(tmp_path / "env", f"git+file://{source}")
    shutil.rmtree(source)
    assert_self_contained(package / "_dist")
    assert_trains_the_example(tmp_path / "env")
