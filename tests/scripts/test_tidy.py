"""Checking files in batches names each finding with its own file and line, and finds nothing that is not there."""

import json
import shutil

import pytest

import tidy
from support.jobs import ROOT

CLEAN = "namespace {\nint helper() { return 1; }\n}\nint NAME() { return helper(); }\n"


def check(folder, **sources):
    """The names of those that pass."""
    shutil.copy(ROOT / ".clang-tidy", folder)
    entries = []
    for name, text in sources.items():
        (file := folder / f"{name}.cc").write_text(text.replace("NAME", name))
        command = f"c++ -std=c++20 -o {name}.o -c {file}"
        entries.append({"directory": str(folder), "file": str(file), "output": f"{name}.o", "command": command})
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    (batch,) = tidy.in_batches(entries)
    return [entry["output"].removesuffix(".o") for entry in tidy.passing(batch, folder)]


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
