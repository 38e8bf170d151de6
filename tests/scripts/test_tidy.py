"""Checking files in batches names each finding with its own file and line, and finds nothing that is not there."""

import json
import shutil
from pathlib import Path

import pytest

import tidy
from support.jobs import ROOT

CLEAN = "namespace {\nint helper() { return 1; }\n}\nint NAME() { return helper(); }\n"


def check(folder, **sources):
    """The names of those that pass."""
    shutil.copy(ROOT / ".clang-tidy", folder)
    for name, text in sources.items():
        (folder / f"{name}.cc").write_text(text.replace("NAME", name))
    (folder / "Unity").mkdir()
    unit = folder / "Unity/unity_0_cxx.cxx"
    unit.write_text("".join(f'#include "{folder}/{name}.cc"\n' for name in sources))
    command = f"c++ -std=c++20 -o unit.o -c {unit}"
    entries = tidy.for_each_source(
        {"directory": str(folder), "file": str(unit), "output": "unit.o", "command": command}
    )
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    (batch,) = tidy.in_batches(entries)
    return [Path(entry["file"]).stem for entry in tidy.passing(batch, folder)]


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ("\nint* nothing() { return 0; }", "modernize-use-nullptr"),
        ("namespace other { class Unused {}; }\nusing other::Unused;", "misc-unused-using-decls"),
    ],
)
def test_a_finding_in_a_later_file_is_named_with_its_own_line(tmp_path, capsys, text, finding):
    assert check(tmp_path, first=CLEAN, second=text) == ["first"]
    output = capsys.readouterr().out
    assert f"{tmp_path}/second.cc:2:" in output
    assert finding in output


def test_files_whose_private_names_collide_pass(tmp_path, capsys):
    assert check(tmp_path, first=CLEAN, second=CLEAN) == ["first", "second"]
    assert capsys.readouterr().out == ""
